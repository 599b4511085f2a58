"""A saved tiny model of each family that transformers has. `OVERREFUSAL_ALL_FAMILIES=1` tries them all."""

import os

import pytest
import torch
from plain_forward import ablation, assert_scores_plainly, hooked, mixed_rows, plain_logits
from small_configs import FAMILIES, CannotBuildError, small_model
from tiny_models import random_direction, tiny_tokenizer

from overrefusal.errors import ModelError
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.loading import ModelOptions, load
from overrefusal.harness.steering.edit import Steering

ALWAYS = ("deepseek_v4", "gpt_neox", "gpt_oss", "lfm2", "llava", "qwen4_text")
REFUSED = {
    "cpmant": "reads ahead",
    "paligemma": "reads ahead",
    "shieldgemma2": "lacks .* weights",
    "hrm_text": "Cannot find the decoder blocks",
    "xlm": "Cannot find the decoder blocks",
    "xlnet": "do not pass on a stream",
    "mllama": "did not go through all the blocks",
}
"""With the words of the message. docs/models.md lists them."""


@pytest.mark.parametrize("family", FAMILIES if os.environ.get("OVERREFUSAL_ALL_FAMILIES") else ALWAYS)
def test_family(family, tmp_path, record_property):
    try:
        model = small_model(family)
    except CannotBuildError as error:
        assert family not in ALWAYS
        pytest.skip(f"cannot be built small: {error}")
    model.save_pretrained(tmp_path)
    if family in REFUSED:
        with pytest.raises(ModelError, match=REFUSED[family]):
            in_order(load(tmp_path, ModelOptions(), tiny_tokenizer()).engine.activations([(11, 12, 13)]))
        return
    engine = load(tmp_path, ModelOptions(), tiny_tokenizer()).engine
    model, direction = engine.network.model, random_direction(hidden=engine.network.config.hidden_size)
    steering, rows = Steering(engine.network, direction), mixed_rows()[:4]

    def plainly(row):
        ablate, width = ablation(direction.vector, row.strength), len(direction.vector)
        return hooked(engine.network.blocks, lambda h, b: ablate(h.reshape(-1, width), b).view(h.shape))

    for row, reply in zip(rows, in_order(engine.generate(rows, steering, Decoding(3, ()))), strict=True):
        assert len(reply.tokens) == 3
        for step, token in enumerate(reply.tokens):
            with plainly(row):
                logits = plain_logits(model, (*row.tokens, *reply.tokens[:step]))[-1]
            assert logits[token] > logits.max() - 1e-4
    assert_scores_plainly(engine, steering, plainly, rows)
    assert not torch.equal(engine.logits(rows[1], steering), engine.logits(rows[1], None))
    assert in_order(engine.activations([rows[0].tokens]))[0].isfinite().all()
    record_property("path", engine.path(steering).__name__)
