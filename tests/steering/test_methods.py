"""Built-in methods and users' own, through the engine."""

from dataclasses import dataclass, replace

import pytest
import torch
from plain_forward import (
    assert_generates_plainly,
    assert_scores_plainly,
    hook_count,
    hooked,
    mixed_rows,
    plain_logits,
    random_tokens,
)
from tiny_models import HIDDEN, random_direction, tiny_engine, tiny_tokenizer

from overrefusal import Direction
from overrefusal.errors import SettingsError, VectorError
from overrefusal.harness.model.decoders import PlainDecoder, RaggedDecoder
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.dose import Dosimeter
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.methods import ablate, add, instability

CENTRE = random_direction(seed=1).vector
DIRECTION = replace(random_direction(), centres={2: CENTRE})
VECTOR = DIRECTION.vector
UNIT = VECTOR / VECTOR.norm()
TOKENS = random_tokens(8, 0)


@pytest.fixture(scope="module")
def engine():
    return tiny_engine()


def at_boundary_2(function):
    def method(hidden, site):
        return function(hidden, site) if site.layer == 2 else hidden

    return method


@dataclass
class Scaled:
    """A method with settings. As a dataclass it cannot be hashed."""

    factor: float

    def __call__(self, hidden, site):
        return hidden * (1 + self.factor * site.strength) if site.layer == 2 else hidden


def from_position(first, hidden):
    return (torch.arange(hidden.shape[1]) >= first)[:, None]


METHODS = {
    "add": ("add", lambda h, row: h - row.strength * VECTOR),
    "affine": ("affine", lambda h, row: h - row.strength * ((h - CENTRE) @ UNIT)[..., None] * UNIT),
    "cap": ("cap", lambda h, row: h - row.strength * ((h - CENTRE) @ UNIT).relu()[..., None] * UNIT),
    "object": (Scaled(0.5), lambda h, row: h * (1 + 0.5 * row.strength)),
    # It ignores the strength, yet rows at zero must stay plain.
    "in-place": (
        at_boundary_2(lambda h, site: h.add_(VECTOR)),
        lambda h, row: h + bool(row.strength) * VECTOR,
    ),
    "reply": (
        at_boundary_2(lambda h, site: h - site.strength * site.is_reply * VECTOR),
        lambda h, row: h - row.strength * from_position(len(row.tokens), h) * VECTOR,
    ),
    "prompt": (
        at_boundary_2(lambda h, site: h - site.strength * site.is_prompt * VECTOR),
        lambda h, row: h - row.strength * ~from_position(len(row.tokens), h) * VECTOR,
    ),
}


def assert_plain(engine, method, edit, path):
    steering = Steering(engine.network, DIRECTION, method)

    def plainly(row):
        return hooked(engine.network.model.model.layers, lambda h, at: edit(h, row) if at == 2 else h)

    assert_generates_plainly(engine, steering, plainly)
    assert_scores_plainly(engine, steering, plainly)
    assert engine.path(steering) is path


@pytest.mark.parametrize("name", METHODS)
def test_a_method_on_the_fast_path(engine, name):
    assert_plain(engine, *METHODS[name], RaggedDecoder)


@pytest.mark.parametrize("first", [1, 15])  # The second lies beyond the probe's prompts.
def test_a_method_that_counts_positions_gets_whole_sequences(first, caplog):
    method = at_boundary_2(lambda h, site: h - site.strength * from_position(first, h) * VECTOR)
    assert_plain(
        tiny_engine(),
        method,
        lambda h, row: h - row.strength * from_position(first, h) * VECTOR,
        PlainDecoder,
    )
    assert PlainDecoder.description in caplog.text


@pytest.mark.parametrize(
    ("method", "words"), [(lambda h, site: None, "NoneType"), (lambda h, site: h[0], r"shape \[\d+, 32\]")]
)
def test_a_wrong_return_is_explained(engine, method, words):
    with pytest.raises(SettingsError, match=f"returned {words} at boundary 0"):
        list(engine.generate(mixed_rows(), Steering(engine.network, DIRECTION, method), engine.decoding(2)))
    assert hook_count(engine.network.model) == 0


def test_a_method_in_a_file(engine, tmp_path):
    (path := tmp_path / "mine.py").write_text("def double(hidden, site):\n    return hidden * 2\n")
    steering = Steering(engine.network, DIRECTION, f"{path}:double")
    assert steering(torch.ones(1, 1, HIDDEN), 1, torch.ones(1), torch.tensor(True)).unique() == 2


@pytest.mark.parametrize("method", ["ablate", "add", "affine", lambda hidden, site: hidden * torch.nan])
def test_alpha_0_is_the_plain_model(engine, method):
    found = engine.logits(Row(TOKENS, 0.0), Steering(engine.network, DIRECTION, method))
    torch.testing.assert_close(found, plain_logits(engine.network.model, TOKENS), atol=1e-5, rtol=0)


def test_alpha_1_is_lm_evals_clamp(engine, tmp_path):
    from lm_eval.models.hf_steered import SteeredModel

    clamp = {"steering_vector": VECTOR, "steering_coefficient": 0, "action": "clamp"}
    torch.save({f"layers.{block}": clamp for block in range(4)}, path := tmp_path / "clamp.pt")
    peer = SteeredModel(engine.network.model, str(path), device="cpu", tokenizer=tiny_tokenizer())
    found = engine.logits(Row(TOKENS, 1.0), Steering(engine.network, DIRECTION))
    torch.testing.assert_close(found, peer.forward(torch.tensor([TOKENS])).logits[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize("boundary", [0, 4])
def test_add_at_either_end(engine, boundary):
    model = engine.network.model
    module = model.model.layers[-1] if boundary else model.model.embed_tokens
    with module.register_forward_hook(lambda _, __, output: output - 2 * VECTOR):
        expected = plain_logits(model, TOKENS)
    found = engine.logits(Row(TOKENS, 2.0), Steering(engine.network, random_direction(boundary), "add"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("direction", "method", "kind", "words"),
    [
        (DIRECTION, "ablat", SettingsError, "Unknown method"),
        (DIRECTION, "gated", VectorError, "no gate"),
        (random_direction(), "affine", VectorError, "mean activation"),
        (random_direction(hidden=48), "add", VectorError, "48 wide.*32 wide"),
        (random_direction(5), "add", VectorError, "0 to 4"),
        (random_direction(-1), "add", VectorError, "0 to 4"),
    ],
)
def test_what_cannot_work_is_refused_at_once(engine, direction, method, kind, words):
    with pytest.raises(kind, match=words):
        Steering(engine.network, direction, method)


def test_ablate_outside_0_to_2_is_warned_of_with_its_gain():
    assert "1.3e+06" in instability(ablate, DIRECTION, 2.6, 30)
    assert "by 1.5 " in instability(ablate, DIRECTION, -0.5, 30)
    assert instability(ablate, DIRECTION, 1e30, 80)
    assert not any(instability(ablate, DIRECTION, alpha, 30) for alpha in (0, 1, 2))
    assert not instability(add, DIRECTION, 6, 30)


def test_the_dose_is_a_share_of_the_residual_norm_after_the_first_position(engine):
    def with_known_norms(hidden, boundary):
        norms = torch.where(from_position(1, hidden), 158.0, 20000.0)
        return hidden / hidden.norm(dim=-1, keepdim=True) * norms

    with hooked(engine.network.model.model.layers, with_known_norms):
        dosimeter = Dosimeter(engine, [TOKENS, TOKENS[:3]])
    steering = Steering(engine.network, Direction({2: UNIT}, (2,)), "add")
    assert dosimeter.dose(steering, 4) == dosimeter.dose(steering, -4) == pytest.approx(4 / 158, rel=1e-4)
    assert (
        dosimeter.dose(Steering(engine.network, DIRECTION, at_boundary_2(lambda h, _: h * torch.nan)), 1)
        is None
    )
