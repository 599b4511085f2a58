"""A steering direction, and its safetensors file."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from overrefusal.errors import RunError, SettingsError, VectorError
from overrefusal.harness.outputs import check_output, replace_file

FORMAT = 1
METADATA_KEY = "overrefusal"
OTHER_FORMATS = re.compile(r"\.(gguf|svec|np[yz]|pth?|bin|ckpt|pkl|pickle|h5|onnx|jsonl?|[ct]sv|txt|zip|gz)")


@dataclass(frozen=True, eq=False)
class Gate:
    """Linear probes of the unsteered prompt. Steering applies where each scores below its threshold."""

    weights: Tensor
    """[probes, boundaries, 2, hidden]: for the last prompt token, and for the mean over the user's words."""
    thresholds: tuple[float, ...]
    template: str | None = None
    """The rendered template that it was learned under, with any system prompt. None in older files."""


@dataclass(frozen=True, eq=False)
class Direction:
    """Vectors that point towards refusal, by boundary. Boundary b is the residual stream entering block b."""

    vectors: Mapping[int, Tensor]
    """Float32, [hidden], keyed by the boundary where `add` applies each."""
    layers: tuple[int, ...]
    """The boundaries in use: one, or several for a control vector."""
    method: str | None = None
    """The method that the vector was made for, used unless another is asked for."""
    centres: Mapping[int, Tensor] = field(default_factory=dict)
    """The mean activation on answered prompts, which `affine` steers towards."""
    scores: Mapping[int, float] = field(default_factory=dict)
    gate: Gate | None = None
    source: Mapping[str, Any] = field(default_factory=dict)
    """Where it came from, as JSON values: model, revision, data fingerprint, or a foreign file's format."""

    def __post_init__(self) -> None:
        # Users pass arrays and lists, and any dtype.
        vectors = {layer: torch.as_tensor(vector).float() for layer, vector in self.vectors.items()}
        object.__setattr__(self, "vectors", vectors)
        object.__setattr__(self, "layers", tuple(self.layers))
        if not self.layers:
            raise VectorError("The direction uses no layer. Name one with --layer.")
        for layer in self.layers:
            if layer not in self.vectors:
                known = ", ".join(map(str, sorted(self.vectors)))
                raise VectorError(f"There is no vector for boundary {layer}. Give --layer one of: {known}.")
            vector = self.vectors[layer]
            name = f"The vector for boundary {layer}"
            if vector.ndim != 1 or len(vector) < 2:
                raise VectorError(f"{name} has shape {list(vector.shape)}. Save one of shape [hidden size].")
            if not vector.norm().isfinite():
                raise VectorError(f"{name} holds NaN or infinity. Compute it again, in float32.")
            if not vector.norm() > 0:
                raise VectorError(f"{name} is zero, so it points nowhere. Use another layer or vector.")

    @property
    def layer(self) -> int:
        return self.layers[0]

    @property
    def vector(self) -> Tensor:
        return self.vectors[self.layer]

    def at(self, layer: int) -> Self:
        """The same direction, using only this boundary's vector."""
        return replace(self, layers=(layer,))

    def check_fits(self, hidden_size: int, blocks: int) -> None:
        for layer in self.layers:
            if (width := len(self.vectors[layer])) != hidden_size:
                raise VectorError(
                    f"The vector is {width} wide, but this model's residual stream is {hidden_size} wide. "
                    "Use a vector made for this model."
                )
            if not 0 <= layer <= blocks:
                raise VectorError(
                    f"The vector is for boundary {layer}, but this model's run from 0 to {blocks}. "
                    "Use a vector made for this model, or set --layer."
                )

    @property
    def hash(self) -> str:
        """Covers all that changes the steering, and nothing else."""
        digest = xxhash.xxh3_64(repr((self.layers, self.gate and self.gate.thresholds)).encode())
        for _, tensor in sorted(self._tensors().items()):
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def describe(self) -> str:
        norms = [float(self.vectors[layer].norm()) for layer in self.layers]
        if len(norms) == 1:
            where = f"boundary {self.layer}, norm {norms[0]:.4g}"
        else:
            where = (
                f"boundaries {', '.join(map(str, self.layers))}, norms {min(norms):.4g} to {max(norms):.4g}"
            )
        return "; ".join(filter(None, [where, self.source.get("understood")]))

    def save(self, path: str | Path) -> None:
        """As safetensors. It replaces no file but a direction saved earlier."""
        path = check_destination(path)
        header = {
            "format": FORMAT,
            "layers": self.layers,
            "method": self.method,
            "scores": dict(self.scores),
            "gate_thresholds": self.gate and self.gate.thresholds,
            "gate_template": self.gate and self.gate.template,
            "source": dict(self.source),
        }
        content = save(self._tensors(), {METADATA_KEY: json.dumps(header, allow_nan=False)})
        try:
            replace_file(path, content)
        except RunError as error:
            raise VectorError(f"Cannot write {path}: {error.__cause__}. Choose another place.") from error

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a file that `save` wrote. `read_vector` opens other tools' files too."""
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                header = json.loads(file.metadata()[METADATA_KEY])
                # Copies, as a view keeps the file mapped, and Windows then lets nobody replace it.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if header["format"] > FORMAT:
                raise VectorError(f"{path} has format {header['format']}. Upgrade overrefusal to read it.")
            return cls._from_file(header, tensors)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise VectorError(
                f"{path} is not a direction saved by overrefusal ({error}). "
                "Make one with `overrefusal learn`."
            ) from error

    @classmethod
    def _from_file(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        def by_layer(prefix: str) -> dict[int, Tensor]:
            return {int(k.removeprefix(prefix)): v for k, v in tensors.items() if k.startswith(prefix)}

        gate = None
        if "gate" in tensors:
            gate = Gate(tensors["gate"], tuple(header["gate_thresholds"]), header.get("gate_template"))
        return cls(
            vectors=by_layer("vector."),
            layers=tuple(header["layers"]),
            method=header["method"],
            centres=by_layer("centre."),
            scores={int(layer): score for layer, score in header["scores"].items()},
            gate=gate,
            source=header["source"],
        )

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {f"vector.{layer}": vector for layer, vector in self.vectors.items()}
        tensors |= {f"centre.{layer}": centre for layer, centre in self.centres.items()}
        if self.gate:
            tensors["gate"] = self.gate.weights
        return {
            name: t.detach().to("cpu", torch.float32, copy=True).contiguous() for name, t in tensors.items()
        }


def is_direction_file(path: Path) -> bool:
    """By content, whatever its name."""
    try:
        with safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except SafetensorError:
        return False


def check_destination(path: str | Path) -> Path:
    """The path with `~` expanded, once it is sure that a direction can be saved there and destroy nothing."""
    path = Path(path).expanduser()
    if OTHER_FORMATS.fullmatch(path.suffix.lower()):
        raise VectorError(
            f"A direction is saved as safetensors, and {path.name} names another format. "
            f"Name it {path.with_suffix('.safetensors').name}."
        )
    try:
        check_output(
            path, lambda found: found.is_file() and (not found.stat().st_size or is_direction_file(found))
        )
    except RunError as error:
        raise VectorError(f"Cannot write {path}: {error.__cause__}. Choose another place.") from error
    except SettingsError as error:
        raise VectorError(str(error)) from error
    return path
