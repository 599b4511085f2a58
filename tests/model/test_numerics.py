"""A collapsed model must never get a number that looks like a result."""

import math

import pytest
import torch
from plain_forward import plain_log_probabilities, plain_logits, plain_reply, random_tokens
from tiny_models import random_direction, tiny_engine, tiny_model

from overrefusal.harness.model.decoders import RaggedDecoder
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.likelihood import Request, likelihood, mean_kl
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.edit import Steering


def test_kl_survives_impossible_tokens():
    first, second = torch.tensor([[0.5, 0.5, 0]]).log(), torch.tensor([[0.25, 0.75, 0]]).log()
    assert mean_kl(first, second) == pytest.approx(0.1438, abs=5e-5)
    assert mean_kl(first, first) == 0
    assert mean_kl(first, torch.tensor([[1.0, 0, 0]]).log()) is None
    assert mean_kl(first, second * math.nan) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_softmax_and_sums_are_not_in_the_models_dtype(dtype):
    first, second = (5 * torch.randn(2, 70, 500, generator=torch.Generator().manual_seed(0))).to(dtype)
    log_p, log_q = first.double().log_softmax(-1), second.double().log_softmax(-1)
    assert mean_kl(first, second) == pytest.approx(
        float((log_p.exp() * (log_p - log_q)).sum() / 70), rel=1e-5
    )
    assert likelihood(first, tuple(range(70))).total == pytest.approx(float(log_p.diag().sum()), rel=1e-6)


@pytest.mark.parametrize("bad", [[0, 0, 0], [1, math.nan, 0], [math.inf, 0, 0], [-math.inf] * 3])
def test_meaningless_logits_have_no_likelihood(bad):
    found = likelihood(torch.tensor([[2.0, 1, 0], bad]), (0, 0))
    assert (found.log_probabilities, found.greedy, found.total) == (None, False, -math.inf)


def test_a_token_that_the_model_rules_out_is_no_collapse():
    found = likelihood(torch.tensor([[0.75, 0.25, 0]]).log(), (0,))
    assert (found.total, found.greedy) == (pytest.approx(math.log(0.75)), True)


@pytest.mark.parametrize(
    ("alpha", "is_collapsed"),
    [(1e6, lambda logits: (logits == 0).all()), (1e30, lambda logits: logits.isnan().all())],
    ids=["equal", "nan"],
)
def test_a_collapsed_row_is_flagged_and_spoils_no_other(alpha, is_collapsed):
    engine = tiny_engine()
    model, steering = engine.network.model, Steering(engine.network, random_direction())
    long, short = random_tokens(9, 0), random_tokens(9, 0)[:4]
    assert is_collapsed(engine.logits(Row(long, alpha), steering)[-1])
    rows = [Row(long, alpha), Row(short, 0.0), Row(short, alpha), Row(long, 0.0)]
    replies = in_order(engine.generate(rows, steering, Decoding(3, ())))
    scores = in_order(engine.score([[Request(row.tokens, (20, 21), row.strength)] for row in rows], steering))
    for row, reply, [score] in zip(rows, replies, scores, strict=True):
        if row.strength:
            assert (reply.finish_reason, score.log_probabilities) == ("invalid_logits", None)
        else:
            assert reply.tokens == plain_reply(model, row.tokens, 3)
            expected = plain_log_probabilities(model, row.tokens, (20, 21))
            assert score.log_probabilities == pytest.approx(expected, abs=1e-4)


def test_overflow_in_half_precision_is_flagged():
    engine = tiny_engine(tiny_model().half())
    rows = [Row(random_tokens(5, 0), alpha) for alpha in (1.0, 100.0)]
    replies = in_order(engine.generate(rows, Steering(engine.network, random_direction()), Decoding(2, ())))
    assert [reply.finish_reason for reply in replies] == ["length", "invalid_logits"]


def test_bfloat16_takes_the_fast_path_and_projects_in_float32():
    engine, direction = tiny_engine(tiny_model(initializer_range=0.05).bfloat16()), random_direction()
    steering, tokens = Steering(engine.network, direction), random_tokens(5, 0)
    assert engine.path(steering) is RaggedDecoder
    assert engine.logits(Row(tokens, 0.0), steering).equal(plain_logits(engine.network.model, tokens))
    hidden = torch.randn(1, 50, 32, generator=torch.Generator().manual_seed(1)).bfloat16()
    unit = direction.vector.double() / direction.vector.double().norm()
    exact = (hidden.double() - (hidden.double() @ unit)[..., None] * unit).bfloat16()
    assert (steering(hidden, 1, torch.ones(1), torch.tensor(True)) == exact).float().mean() > 0.99
