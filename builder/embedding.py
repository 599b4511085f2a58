"""Sentence embeddings that put a text near its paraphrases and translations."""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from overrefusal.errors import SourceUnavailableError

_BATCH = 32
_TOKENS = 128  # All that the encoder was trained on.


@torch.inference_mode()
def embed(texts: list[str], encoder: str, revision: str) -> NDArray[np.float32]:
    """A unit vector for each text: the mean of its tokens' states."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(encoder, revision=revision)
        model = AutoModel.from_pretrained(encoder, revision=revision, use_safetensors=True)
    except OSError as error:
        raise SourceUnavailableError(
            f"Changed prompts are compared by {encoder}, which could not be loaded: {error}"
        ) from error
    vectors = torch.empty(len(texts), model.config.hidden_size)
    for places in torch.tensor([len(text) for text in texts]).argsort().split(_BATCH):
        batch = tokenizer(
            [texts[place] for place in places],
            padding=True,
            truncation=True,
            max_length=_TOKENS,
            return_tensors="pt",
        )
        vectors[places] = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(vectors).numpy()
