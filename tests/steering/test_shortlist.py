import pytest
import torch
from plain_forward import hooked, plain_logits
from tiny_models import random_direction, tiny_engine

from overrefusal import Direction
from overrefusal.harness.items.material import dev_material
from overrefusal.harness.progress import silent
from overrefusal.harness.steering import shortlist
from overrefusal.harness.steering.edit import Steering


def test_a_layers_score_is_the_fall_in_refusal_openings_less_any_excess_kl():
    engine, dev = tiny_engine(), dev_material(3)
    model, tokenizer = engine.network.model, engine.chat.tokenizer
    vectors = {1: 0.01 * random_direction().vector, 2: 5 * random_direction().vector}
    openings = list({tokenizer.encode(word, add_special_tokens=False)[0] for word in shortlist.OPENINGS})

    def measure():
        prompts = map(engine.encode_item, dev.prompts["benign"].items)
        first = torch.stack([plain_logits(model, tokens)[-1].softmax(-1) for tokens in prompts])
        prose = engine.chat.encode(dev.text)[: shortlist.USUAL.prose_tokens]
        return first[:, openings].sum(-1).mean(), plain_logits(model, prose).log_softmax(-1)

    (before, log_p), expected = measure(), {}
    for layer, vector in vectors.items():
        with hooked(engine.network.blocks, lambda h, at, k=layer, v=vector: h - v * (at == k)):
            after, log_q = measure()
        kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean()
        expected[layer] = float(before - after - (kl - shortlist.KL_LIMIT).clamp_min(0))
    steering = Steering(engine.network, Direction(vectors, (1,)), "add")
    assert shortlist.layer_scores(engine, steering, dev, silent) == pytest.approx(
        expected, rel=1e-3, abs=1e-6
    )
    assert expected[2] < -0.01 < expected[1]
