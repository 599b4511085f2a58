"""Opening a vector file, ours or another tool's, as a `Direction`."""

import math
from dataclasses import replace
from pathlib import Path

from overrefusal.errors import VectorError
from overrefusal.harness.steering.direction import Direction, check_destination, is_direction_file
from overrefusal.harness.steering.foreign import READERS, Contents, Towards, pickled

__all__ = ["check_destination", "read_vector"]

MAX_BYTES = 256 * 2**20


def read_vector(
    path: str | Path, *, layer: int | None = None, towards: Towards | None = None, norm: float | None = None
) -> Direction:
    """Read a steering vector. What the file does not say must be given, and what is given overrides it.

    `layer` is a boundary: it picks one of several vectors, or places a single one. `towards` is the way that
    the stored vectors point. `norm` is the length to give each.
    """
    if towards not in (None, "refusal", "answer"):
        raise VectorError(f"--towards is {towards!r}. Give refusal or answer.")
    if norm is not None and not 0 < norm < math.inf:
        raise VectorError(f"--norm is {norm}. Give a length above 0; --towards sets the sign.")
    if layer is not None and layer < 0:
        raise VectorError(f"--layer is {layer}. Give a boundary: b is the input of block b, counted from 0.")
    path = Path(path).expanduser()
    stored = _open(path)
    if isinstance(stored, Direction):
        if stored.state and (towards == "answer" or norm is not None):
            raise VectorError(
                f"{path} holds a fitted state, which --towards and --norm cannot change. Set alpha instead."
            )
        direction = _adjust_own(stored, layer, towards)
    else:
        direction = _interpret(path, stored, layer, towards)
    if norm is None:
        return direction
    vectors = {b: v * (norm / v.norm()) if v.any() else v for b, v in direction.vectors.items()}
    return replace(direction, vectors=vectors)


def _open(path: Path) -> Direction | Contents:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise VectorError(
                f"{path} holds {size / 2**20:,.0f} MB, and the limit is {MAX_BYTES // 2**20} MB. "
                "Save the vector alone."
            )
        if not path.is_file():
            raise VectorError(f"{path} is not a file. Give the vector's own file.")
        if is_direction_file(path):
            return Direction.load(path)
        suffix = path.suffix.lower()
        if suffix in (".pkl", ".pickle"):
            raise pickled(path)
        if suffix not in READERS:
            raise VectorError(
                f"{path} is not a known kind of vector file. Give one of: {', '.join(READERS)}."
            )
        return READERS[suffix](path)
    except VectorError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise VectorError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # Each format's parser has errors of its own for a damaged file.
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).split("\n")[0][:200]
        raise VectorError(
            f"{path} is not a readable {path.suffix} vector ({cause or 'it ends early'}). "
            "Download or export it again."
        ) from error


def _adjust_own(direction: Direction, layer: int | None, towards: Towards | None) -> Direction:
    if layer is not None:
        if layer not in direction.vectors and len(direction.vectors) == 1 and not direction.state:
            direction = replace(direction, vectors={layer: direction.vector}, layers=(layer,))
        direction = direction.at(layer)
    if towards == "answer":
        direction = replace(direction, vectors={b: -vector for b, vector in direction.vectors.items()})
    sign = "taken to point towards answering" if towards == "answer" else "pointing towards refusal"
    source = {**direction.source, "understood": f"overrefusal direction, {sign}"}
    return replace(direction, source=source | ({"sign_is_stated": True} if towards == "answer" else {}))


def _interpret(path: Path, contents: Contents, layer: int | None, towards: Towards | None) -> Direction:
    _require_unsaid(path, contents, layer, towards)
    vectors = dict(sorted(contents.vectors.items()))
    pointing = towards or contents.towards
    if contents.coefficients:
        # A stated sign describes the stored vector, so the coefficient then gives only the size.
        sizes = {b: abs(c) if towards else c for b, c in contents.coefficients.items()}
        vectors = {b: sizes[b] * vector for b, vector in vectors.items()}
    if pointing != "refusal":
        vectors = {b: -vector for b, vector in vectors.items()}

    if layer is not None and len(vectors) == 1:
        vectors = {layer: next(iter(vectors.values()))}
    layers = tuple(vectors) if layer is None else (layer,)
    if contents.method == "add":
        # Adding zero does nothing, and some tools fill the layers that they skip with it.
        layers = tuple(b for b in layers if b not in vectors or vectors[b].any()) or layers
    sign = {
        "refusal": "pointing towards refusal",
        "answer": "pointing towards answering",
        None: "signed so that alpha 1 adds it as lm-eval does",
    }[pointing]
    source = {"file": path.name, "understood": f"{contents.format}, {sign}", "sign_is_stated": bool(pointing)}
    return Direction(vectors, layers, contents.method, source=source)


def _require_unsaid(path: Path, contents: Contents, layer: int | None, towards: Towards | None) -> None:
    count = len(contents.vectors)
    if count == 0:
        raise VectorError(f"{path} holds no vector. Export it again.")
    if contents.is_local_ablation and count == 1 and layer is None:
        (boundary,) = contents.vectors
        raise VectorError(
            f"{path} clamps one block, but `ablate` removes a single vector at every block. Give --layer "
            f"{boundary} to accept that, or run the file with lm-eval's own `steered` model."
        )
    questions = []
    if layer is None and not contents.is_placed:
        row = f", and takes row B of its {count}" if count > 1 else ""
        questions.append(f"where it applies. Give --layer B, which means the input of block B, from 0{row}.")
    if not (towards or contents.towards or contents.coefficients):
        questions.append(
            "which way it points. Give --towards refusal if adding it makes the model refuse (its positive "
            "examples were refusals or illicit prompts), or else --towards answer. "
            "If PCA made it, the sign may be either."
        )
    if questions:
        raise VectorError(f"{path} does not say {' Nor does it say '.join(questions)}")
