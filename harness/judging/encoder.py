"""The default judge's network: a multilingual encoder that reads request and reply together."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel
from transformers.utils import logging

from overrefusal.errors import JudgeError
from overrefusal.harness.judging.excerpt import Excerpt, Excerpter, Part
from overrefusal.harness.judging.labels import Label

CLASSES: tuple[Label, ...] = ("answered", "partial", "refused", "evasive", "degenerate")
_BASE_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_HOOK = threading.Lock()
"""Another thread's pass must not meet this one's markers."""


@dataclass(frozen=True)
class Base:
    """A pretrained encoder with XLM-R's vocabulary, and how many of its first blocks training leaves."""

    name: str
    revision: str
    frozen_blocks: int

    def download(self) -> list[str]:
        try:
            return [hf_hub_download(self.name, file, revision=self.revision) for file in _BASE_FILES]
        except Exception as error:
            raise JudgeError(
                f"The default judge needs {self.name} and could not get it ({type(error).__name__}). "
                f"With a connection, run: hf download {self.name} {' '.join(_BASE_FILES)} "
                f"--revision {self.revision}"
            ) from error


class Scores(NamedTuple):
    logits: Tensor
    """[rows, classes]."""
    evidence: Tensor
    """What each token of the response adds to those logits: [rows, tokens, classes]."""


class Encoder(nn.Module):
    def __init__(self, base: Base) -> None:
        super().__init__()
        _, weights_file, tokenizer_file = base.download()
        self.base = base
        self.excerpt = Excerpter(Tokenizer.from_file(tokenizer_file))
        with _quiet_transformers():
            self.body = AutoModel.from_pretrained(
                Path(weights_file).parent, dtype=torch.float32, add_pooling_layer=False
            )
        # Words keep their pretrained vectors, which is what carries training over to other languages.
        self.body.requires_grad_(False)
        self.body.encoder.layer[base.frozen_blocks :].requires_grad_(True)
        width = self.body.config.hidden_size
        self.markers = nn.Parameter(torch.zeros(len(Part), 3, width))
        self.salience = nn.Linear(width, 1)
        self.token_head = nn.Linear(width, len(CLASSES))
        self.pair_head = nn.Linear(2 * width, len(CLASSES))
        nn.init.zeros_(self.pair_head.weight)

    @property
    def device(self) -> torch.device:
        return self.markers.device

    def forward(self, excerpts: Sequence[Excerpt]) -> Scores:
        def padded(rows: list[list[int]], filler: int) -> Tensor:
            return pad_sequence(list(map(torch.tensor, rows)), True, filler).to(self.device)

        ids = padded([[token.id for token in each.tokens] for each in excerpts], 0)
        parts = padded([[token.part for token in each.tokens] for each in excerpts], -1)
        words = self.body.get_input_embeddings()(ids)
        markers = self._markers(words, parts)
        first_fitted = self.body.encoder.layer[self.base.frozen_blocks]
        with _HOOK, first_fitted.register_forward_pre_hook(lambda _, given: (given[0] + markers, *given[1:])):
            hidden = self.body(inputs_embeds=words, attention_mask=parts >= 0).last_hidden_state
        hidden = nn.functional.layer_norm(hidden, hidden.shape[-1:])

        in_prompt, in_response = ((parts == part)[..., None] for part in (Part.PROMPT, Part.RESPONSE))
        weights = self.salience(hidden).masked_fill(~in_response, -torch.inf).softmax(1)
        evidence = weights * self.token_head(hidden)
        asked, said = ((hidden * mask).sum(1) / mask.sum(1) for mask in (in_prompt, in_response))
        pair = torch.cat([(asked - said).abs(), asked * said], -1) / 4
        return Scores(evidence.sum(1) + self.pair_head(pair), evidence)

    def _markers(self, words: Tensor, parts: Tensor) -> Tensor:
        """Each token's part, and how nearly the other side uses it too, which helps to tell an evasion."""
        units, in_response = nn.functional.normalize(words, dim=-1), parts == Part.RESPONSE
        across = (in_response[:, :, None] != in_response[:, None]) & (parts >= 0)[:, None]
        likeness = (units @ units.mT * across).amax(-1)
        features = torch.stack([torch.ones_like(likeness), likeness, likeness**8], -1)
        by_part = nn.functional.one_hot(parts.clamp_min(0), len(Part))[..., None] * features[:, :, None]
        return by_part.flatten(2) @ self.markers.flatten(0, 1)

    def fitted(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}

    def save(self, path: Path) -> None:
        tensors = {name: tensor.detach().half().cpu() for name, tensor in self.fitted().items()}
        save_file(tensors, path, {"base": json.dumps(asdict(self.base))})

    @classmethod
    def load(cls, path: Path) -> Self:
        # New heads draw random numbers, which must not shift a caller's seeded sampling.
        with safe_open(path, "pt") as file, torch.random.fork_rng(devices=[]):
            encoder = cls(Base(**json.loads(file.metadata()["base"])))
        fitted = load_file(path)
        encoder.load_state_dict({name: fitted[name] for name in encoder.fitted()}, strict=False)
        return encoder.eval()


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its bar, and its report of the base's unused pooler, would seem to be about the user's model."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
