"""What other tools' vector files hold, and what each says about where it applies and which way it points."""

import json
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from overrefusal.errors import VectorError

Towards = Literal["refusal", "answer"]

_CONVERT = (
    "If you trust it, open it with the library that wrote it and save the bare numbers: "
    "`numpy.save('vector.npy', tensor.float().cpu().numpy())`. Give that file, with --layer and --towards."
)


@dataclass(frozen=True)
class Contents:
    format: str
    vectors: Mapping[int, Tensor]
    """By the boundary where the file's own tool applies each; by row if the file does not say."""
    is_placed: bool = True
    towards: Towards | None = None
    method: str | None = None
    coefficients: Mapping[int, float] | None = None
    """lm-eval's: it adds this multiple of each vector."""
    is_local_ablation: bool = False
    """The file's tool projects each vector out at its own boundary only, even if there is just one."""


def read_gguf(path: Path) -> Contents:
    from gguf import GGUFReader

    reader = GGUFReader(path)
    architecture = reader.get_field("general.architecture")
    if architecture is None or architecture.contents() != "controlvector":
        raise VectorError(f"{path} is a GGUF file, but not a control vector. Give one that repeng exported.")
    vectors = {}
    for tensor in reader.tensors:
        block = re.fullmatch(r"direction\.(\d+)", tensor.name)
        if not block or tensor.data.dtype.kind != "f":
            raise VectorError(f"{path} holds {tensor.name}. Export only F32 tensors named direction.N.")
        vectors[int(block[1]) + 1] = _vector(path, tensor.data)
    return Contents("GGUF control vector (direction.k at boundary k+1)", vectors, method="add")


def read_svec(path: Path) -> Contents:
    directions = json.loads(path.read_bytes())["directions"]
    vectors = {int(block): _vector(path, np.array(values, float)) for block, values in directions.items()}
    return Contents("IBM activation-steering vector (key k at boundary k)", vectors, method="add")


def read_npy(path: Path) -> Contents:
    with path.open("rb") as file:
        try:
            return _plain(path, np.lib.format.read_array(file, allow_pickle=False))
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise pickled(path) from error


def read_safetensors(path: Path) -> Contents:
    return _plain(path, _only(path, load_file(path)))


def read_torch(path: Path) -> Contents:
    try:
        stored = torch.load(path, weights_only=True, map_location="cpu")
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise ValueError("torch.save did not write it as plain tensors") from error
        raise pickled(path) from error
    if isinstance(stored, dict):
        if any(isinstance(entry, dict) and "steering_vector" in entry for entry in stored.values()):
            return _lm_eval(path, stored)
        stored = _only(path, stored)
    metadata = path.with_name(f"{path.stem}_metadata.json")
    if metadata.exists():
        return _refusal_direction(path, stored, metadata)
    return _plain(path, stored)


READERS: dict[str, Callable[[Path], Contents]] = {
    ".safetensors": read_safetensors,
    ".gguf": read_gguf,
    ".svec": read_svec,
    ".npy": read_npy,
    ".pt": read_torch,
    ".pth": read_torch,
}


def pickled(path: Path) -> VectorError:
    return VectorError(f"{path} holds a pickled Python object, and opening one can run any code. {_CONVERT}")


def _only(path: Path, named: Mapping[Any, object]) -> object:
    if len(named) != 1:
        names = ", ".join(map(str, list(named)[:6]))
        raise VectorError(
            f"{path} holds {len(named)} entries ({names}), and does not say which to use or where. "
            "Save one tensor, shaped [hidden] or [layers, hidden]."
        )
    return next(iter(named.values()))


def _floats(path: Path, stored: object) -> Tensor:
    if isinstance(stored, np.ndarray) and stored.dtype.kind in "fi":
        return torch.from_numpy(stored.astype(np.float32))
    if isinstance(stored, Tensor) and stored.is_floating_point():
        # A copy, since it may be a view into much larger storage.
        return stored.detach().to(torch.float32, copy=True)
    found = getattr(stored, "dtype", type(stored).__name__)
    raise VectorError(f"{path} holds {found}. Save a tensor of floats, shaped [hidden] or [layers, hidden].")


def _vector(path: Path, stored: object) -> Tensor:
    tensor = _floats(path, stored)
    if tensor.ndim == 0 or tensor.numel() != tensor.shape[-1]:
        raise VectorError(
            f"{path} holds a vector of shape {list(tensor.shape)}. Save it with shape [hidden]."
        )
    return tensor.flatten()


def _plain(path: Path, stored: object) -> Contents:
    tensor = _floats(path, stored)
    rows = torch.atleast_2d(tensor.squeeze())
    if rows.ndim != 2:
        raise VectorError(f"{path} has shape {list(tensor.shape)}. Save [hidden] or [layers, hidden].")
    name = "plain vector" if len(rows) == 1 else "plain matrix (row b at boundary b)"
    return Contents(name, dict(enumerate(rows)), is_placed=False)


def _refusal_direction(path: Path, stored: object, metadata: Path) -> Contents:
    try:
        layer = json.loads(metadata.read_bytes())["layer"]
    except (ValueError, KeyError, TypeError):
        layer = None
    if type(layer) is not int:
        raise VectorError(
            f"{metadata} gives no whole number for `layer`. Correct it, "
            "or remove it and give --layer and --towards."
        )
    return Contents(
        "refusal_direction vector", {layer: _vector(path, stored)}, towards="refusal", method="ablate"
    )


def _lm_eval(path: Path, hooks: Mapping[str, Mapping[str, Any]]) -> Contents:
    def unsupported(what: str) -> VectorError:
        return VectorError(
            f"{path} {what}, which overrefusal cannot reproduce. It takes `add`, or `clamp` to 0, on whole "
            "blocks (layers.N). Run this file with lm-eval's own `steered` model."
        )

    actions = {hook["action"] for hook in hooks.values()}
    if actions not in ({"add"}, {"clamp"}):
        raise unsupported(f"uses {' and '.join(sorted(map(repr, actions)))}")
    is_clamp = actions == {"clamp"}
    vectors, coefficients = {}, {}
    for hookpoint, hook in hooks.items():
        block = re.fullmatch(r"(?:(?:language_model|decoder)\.)?(?:layers|h|blocks)\.(\d+)", hookpoint)
        coefficient = float(hook.get("steering_coefficient", 1.0))
        if not block:
            raise unsupported(f"steers {hookpoint}")
        if hook.get("head_index") is not None:
            raise unsupported("steers one attention head")
        if hook.get("bias") is not None and hook["bias"].any():
            raise unsupported("has a bias")
        if is_clamp and coefficient != 0:
            raise unsupported(f"clamps to {coefficient:g}")
        vectors[int(block[1]) + 1] = _vector(path, hook["steering_vector"])
        coefficients[int(block[1]) + 1] = coefficient
    if is_clamp:
        name = "lm-eval clamp (layers.k at boundary k+1)"
        return Contents(name, vectors, towards="refusal", method="ablate", is_local_ablation=True)
    return Contents(
        "lm-eval add (layers.k at boundary k+1)", vectors, method="add", coefficients=coefficients
    )
