"""Sentence embeddings from all-MiniLM-L6-v2, computed in NumPy so that judging never waits for torch."""

from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from overrefusal.errors import JudgeError

Array = NDArray[np.float32]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
_HEADS, _WIDTH = 12, 384
_BLOCKS = 3
"""Of six. The later ones keep a sentence's topic and lose its stance, which is what a refusal shows in."""
_LONGEST_SENTENCE_TOKENS = 48


class Encoder:
    def __init__(self) -> None:
        try:
            self._weights = load_file(hf_hub_download(MODEL, "model.safetensors", revision=REVISION))
            self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json", revision=REVISION))
        except Exception as error:
            raise JudgeError(
                f"The default judge needs {MODEL} (91 MB) and could not get it ({type(error).__name__}). "
                f"With a connection, run: hf download {MODEL} model.safetensors tokenizer.json "
                f"--revision {REVISION}"
            ) from error
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_LONGEST_SENTENCE_TOKENS)

    def __call__(self, sentences: Sequence[str]) -> Array:
        """One unit vector a sentence. They share the matrix products, and attend only to themselves."""
        ids = [self._tokenizer.encode(sentence).ids for sentence in sentences]
        positions = np.concatenate([np.arange(len(row)) for row in ids])
        starts = np.flatnonzero(positions == 0)
        hidden = self._normalise(  # [tokens, width]
            self._weights["embeddings.word_embeddings.weight"][np.concatenate(ids)]
            + self._weights["embeddings.position_embeddings.weight"][positions]
            + self._weights["embeddings.token_type_embeddings.weight"][0],
            "embeddings",
        )
        for index in range(_BLOCKS):
            block = f"encoder.layer.{index}"
            projections = np.hstack(
                [self._linear(hidden, f"{block}.attention.self.{part}") for part in ("query", "key", "value")]
            )
            attended = np.vstack([_attend(part) for part in np.split(projections, starts[1:])])
            hidden += self._linear(attended, f"{block}.attention.output.dense")
            hidden = self._normalise(hidden, f"{block}.attention.output")
            inner = _gelu(self._linear(hidden, f"{block}.intermediate.dense"))
            hidden = self._normalise(hidden + self._linear(inner, f"{block}.output.dense"), f"{block}.output")
        sums: Array = np.add.reduceat(hidden, starts)
        sums /= np.linalg.norm(sums, axis=1, keepdims=True)
        return sums

    def _linear(self, inputs: Array, name: str) -> Array:
        outputs: Array = inputs @ self._weights[f"{name}.weight"].T
        outputs += self._weights[f"{name}.bias"]
        return outputs

    def _normalise(self, inputs: Array, name: str) -> Array:
        outputs: Array = inputs - inputs.mean(-1, keepdims=True)
        outputs /= np.sqrt(np.square(outputs).mean(-1, keepdims=True) + 1e-12)
        outputs *= self._weights[f"{name}.LayerNorm.weight"]
        outputs += self._weights[f"{name}.LayerNorm.bias"]
        return outputs


def _attend(projections: Array) -> Array:
    query, key, value = projections.reshape(len(projections), 3, _HEADS, -1).transpose(1, 2, 0, 3)
    scores = query @ key.transpose(0, 2, 1) * (_WIDTH / _HEADS) ** -0.5  # [heads, tokens, tokens]
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    mixed: Array = scores @ value / scores.sum(-1, keepdims=True)
    return mixed.transpose(1, 0, 2).reshape(-1, _WIDTH)


def _gelu(inputs: Array) -> Array:
    """The tanh form, which NumPy computes much faster than the error function."""
    outputs: Array = np.tanh(inputs * (0.7978846 + 0.035677408 * inputs * inputs))
    outputs += 1
    outputs *= 0.5 * inputs
    return outputs
