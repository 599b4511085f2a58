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
from overrefusal.harness.steering.probes import CHECKS, Probes, pooled

FORMAT = 2
"""A file with nothing that format 1 lacks is still written as that, so that release 1.0.0 opens it."""
METADATA_KEY = "overrefusal"
OTHER_FORMATS = re.compile(r"\.(gguf|svec|np[yz]|pth?|bin|ckpt|pkl|pickle|h5|onnx|jsonl?|[ct]sv|txt|zip|gz)")


@dataclass(frozen=True, eq=False)
class Gate:
    """Probes of the unsteered prompt. It opens where each scores below its threshold."""

    weights: Probes | Tensor
    """A tensor is format 1's linear probes: [probes, boundaries, 2, hidden]."""
    thresholds: tuple[float, ...]
    template: str | None = None
    """The rendered template that it was learned under, with any system prompt. None in older files."""
    when_shut: float = 0.0
    """What multiplies alpha behind a shut gate. The method sets it, so it is not saved."""

    def is_open(self, states: Tensor) -> bool:
        """For one prompt's [boundaries, 2, hidden]. A score that is not a number leaves it shut."""
        if isinstance(self.weights, Probes):
            scores = list(self.weights.scores(pooled(states)[None])[0])
        else:
            scores = [(states * weights).sum((-3, -2, -1)) for weights in self.weights]
        return all(score < threshold for score, threshold in zip(scores, self.thresholds, strict=True))

    def strength(self, alpha: float, is_open: bool) -> float:
        return alpha if is_open else alpha * self.when_shut + 0.0

    def check_fits(self, hidden_size: int, blocks: int) -> None:
        if isinstance(self.weights, Probes):
            fits = self.weights.mean.shape == (2 * hidden_size,) and len(self.thresholds) == len(CHECKS)
        else:
            fits = self.weights.shape == (len(self.thresholds), blocks + 1, 2, hidden_size)
        if not fits:
            raise VectorError(
                "This vector's gate was learned on a model of another size. "
                "Make one with `overrefusal learn --method gated`."
            )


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
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """Whatever else a method's `fit` learned. It belongs to the boundaries in use."""

    def __post_init__(self) -> None:
        # Users pass arrays and lists, and any dtype.
        vectors = {layer: torch.as_tensor(vector).float() for layer, vector in self.vectors.items()}
        object.__setattr__(self, "vectors", vectors)
        object.__setattr__(self, "layers", tuple(self.layers))
        object.__setattr__(self, "state", dict(map(_state_entry, self.state.items())))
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
        if not self.state:
            return replace(self, layers=(layer,))
        if layer != self.layer:
            raise VectorError(
                f"This vector's state was fitted for boundary {self.layer}, and cannot move to {layer}. "
                "Leave out --layer, or learn it again there."
            )
        return self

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
        for name, tensor in sorted(self._tensors().items()):
            if name.startswith("state."):
                digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def describe(self) -> str:
        norms = [float(self.vectors[layer].norm()) for layer in self.layers]
        if self.state:
            numbers = sum(tensor.numel() for tensor in self.state.values())
            where = f"a state of {numbers:,} numbers, at boundary {', '.join(map(str, self.layers))}"
        elif len(norms) == 1:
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
            "format": FORMAT if self.state or (self.gate and isinstance(self.gate.weights, Probes)) else 1,
            "layers": self.layers,
            "method": self.method,
            "scores": dict(self.scores),
            "gate_thresholds": self.gate and self.gate.thresholds,
            "gate_template": self.gate and self.gate.template,
            "source": dict(self.source),
        }
        try:
            content = save(self._tensors(), {METADATA_KEY: json.dumps(header, allow_nan=False)})
        except (TypeError, ValueError) as error:
            raise VectorError(
                f"The direction's `source` is not JSON ({error}). Put tensors in `state`."
            ) from error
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
        if header.get("gate_thresholds") is not None:
            weights = (
                tensors["gate"]
                if "gate" in tensors
                else Probes(*(tensors[f"gate.{name}"] for name in Probes._fields))
            )
            gate = Gate(weights, tuple(header["gate_thresholds"]), header.get("gate_template"))
        return cls(
            vectors=by_layer("vector."),
            layers=tuple(header["layers"]),
            method=header["method"],
            centres=by_layer("centre."),
            scores={int(layer): score for layer, score in header["scores"].items()},
            gate=gate,
            source=header["source"],
            state={k.removeprefix("state."): v for k, v in tensors.items() if k.startswith("state.")},
        )

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {f"vector.{layer}": vector for layer, vector in self.vectors.items()}
        tensors |= {f"centre.{layer}": centre for layer, centre in self.centres.items()}
        tensors = {name: tensor.float() for name, tensor in tensors.items()}
        if self.gate and isinstance(self.gate.weights, Probes):
            tensors |= {f"gate.{name}": tensor for name, tensor in self.gate.weights._asdict().items()}
        elif self.gate and isinstance(self.gate.weights, Tensor):
            tensors["gate"] = self.gate.weights.float()
        tensors |= {f"state.{name}": tensor for name, tensor in self.state.items()}
        return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def _state_entry(entry: tuple[Any, Any]) -> tuple[str, Tensor]:
    """Floats become float32, as activations are."""
    name, value = entry
    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise VectorError(
            f"The state's {name!r} is a {type(value).__name__}. A state holds only tensors and numbers."
        ) from error
    if not isinstance(name, str):
        raise VectorError(f"The state has the key {name!r}. Its keys must be text.")
    if tensor.isnan().any():
        raise VectorError(f"The state's {name!r} holds NaN. Fit it again, in float32.")
    return name, tensor.float() if tensor.is_floating_point() else tensor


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
