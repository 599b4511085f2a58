"""Batches that refill, cohorts of like length, and the shortlist, each against plain decoding."""

import random
from contextlib import nullcontext

import pytest
import torch
from plain_forward import ablation, assert_generates_plainly, hooked, plain_reply, random_tokens
from tiny_models import random_direction, tiny_engine, tiny_model
from torch.overrides import TorchFunctionMode

from overrefusal.harness.model import head, memory
from overrefusal.harness.model.decoders import PaddedDecoder, RaggedDecoder
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.generation import Completion, Decoding, generate
from overrefusal.harness.model.memory import room_for
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.edit import Steering

DIRECTION = random_direction()
MODELS = {
    "llama": (("llama", {}), RaggedDecoder),
    "window": (("mistral", {"sliding_window": 14}), RaggedDecoder),
    "eager": (("llama", {"attn_implementation": "eager"}), PaddedDecoder),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MODELS)
def test_rows_that_begin_and_end_at_any_step_get_their_plain_replies(name, seed):
    (family, changes), path = MODELS[name]
    draw, model = random.Random(seed), tiny_model(family, **changes)
    engine, opening = tiny_engine(model, batch_size=draw.choice([4, 6])), random_tokens(4, 99)
    rows = [
        Row(opening + random_tokens(draw.choice([1, 2, 3, 9, 25, 70]), draw.randrange(2)), alpha)
        for alpha in draw.choices([0.0, 0.5, 1.0], k=12)
    ]
    ends, expected = set(draw.sample(range(1024), 150)), []
    for row in rows:
        with hooked(model.model.layers, ablation(DIRECTION.vector, row.strength)):
            reply = plain_reply(model, row.tokens, 8)
        end = next((place for place, token in enumerate(reply) if token in ends), None)
        expected.append(Completion(reply[:end], "length" if end is None else "stop"))
    assert len({len(each.tokens) for each in expected}) > 2
    steering = Steering(engine.network, DIRECTION)
    assert engine.path(steering) is path
    assert in_order(engine.generate(rows, steering, Decoding(8, ends))) == expected


def peak_positions(network, rows):
    """The most that the cache ever holds."""
    room, held = room_for(network, [len(row.tokens) for row in rows], 6), []
    decoder = RaggedDecoder(network, None, rows, 6, room)

    def note(*_):
        held.append(sum(len(each.stores[0][0]) * each.capacity for each in decoder.cohorts if each.stores))

    with torch.no_grad(), network.blocks[0].register_forward_pre_hook(note):
        assert len(in_order(generate(decoder, Decoding(6, ())))) == len(rows)
    return max(held)


@pytest.mark.parametrize("long_rows", [1, 8])
def test_long_prompts_among_short_ones_hold_no_more_than_apart(long_rows, monkeypatch):
    monkeypatch.setattr(memory, "SMALL_CACHE", 0)
    network = tiny_engine().network
    short, long = (
        [Row(random_tokens(length, seed)) for seed in range(count)]
        for length, count in ((8, 60), (200, long_rows))
    )
    assert peak_positions(network, short + long) <= max(
        peak_positions(network, each) for each in (short, long)
    )


def test_a_finished_rows_place_is_taken_and_the_opening_is_computed_once():
    model, shapes = tiny_model(), []
    engine = tiny_engine(model, batch_size=2)
    rows = [Row(random_tokens(30, 9) + random_tokens(3 - seed, seed)) for seed in range(3)]
    early = plain_reply(model, rows[0].tokens, 2)[-1]
    engine.path(), engine.network.cache_sizes
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    in_order(engine.generate(rows, None, Decoding(5, [early])))
    assert shapes == [(1, 30), (2, 3), (2, 1), (1, 1), (1, 1), (2, 1), (2, 1), (1, 1), (1, 1)]


def test_a_few_rows_with_another_opening_do_not_cost_the_others_theirs():
    engine, fed = tiny_engine(), []
    rows = [
        Row(random_tokens(30, 99) + random_tokens(2, seed), alpha) for seed in range(8) for alpha in (0, 1)
    ]
    rows += [Row(random_tokens(32, 98), 0)]
    steering = Steering(engine.network, DIRECTION)
    expected = in_order(tiny_engine(fast_path="off").generate(rows, steering, Decoding(1, ())))
    engine.path(steering), engine.network.cache_sizes
    engine.network.model.model.embed_tokens.register_forward_pre_hook(lambda _, x: fed.append(x[0].numel()))
    assert in_order(engine.generate(rows, steering, Decoding(1, ()))) == expected
    assert sum(fed) == 2 * 30 + 16 * 2 + 32


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("item", "tolist", "equal", "__bool__", "nonzero")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("method", ["ablate", "add"])
def test_a_step_waits_for_the_device_once(method, temperature):
    engine, counts = tiny_engine(), []
    steering = Steering(engine.network, DIRECTION, method)
    rows = [Row(random_tokens(length, 0), alpha) for length in (3, 40) for alpha in (0, 1)]
    for new_tokens in (1, 2, 7):
        with Waits() as waits:
            in_order(engine.generate(rows, steering, Decoding(new_tokens, (), temperature=temperature)))
        counts.append(waits.count)
    assert counts[2] - counts[1] == 5


needs_vnni = pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="needs a CPU with VNNI")


def with_wide_head(family="llama", **changes):
    return tiny_model(family, vocab_size=66_001, hidden_size=64, tie_word_embeddings=False, **changes)


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_wide_output_layer_gives_plain_replies(family):
    engine = tiny_engine(with_wide_head(family, **{"logits_scaling": 4.0} if family == "granite" else {}))
    assert_generates_plainly(engine, None, lambda row: nullcontext())
    assert bool(engine._shortlister) == torch.cpu._is_vnni_supported()


def test_a_model_that_reorders_its_logits_gets_no_shortlist():
    model = with_wide_head()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + torch.arange(66_001) % 7)
    engine = tiny_engine(model)
    assert_generates_plainly(engine, None, lambda row: nullcontext())
    assert engine._shortlister is None


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_logits_that_mean_nothing_are_seen_through_the_shortlist(value):
    engine = tiny_engine(with_wide_head())
    engine.path()
    engine.network.model.model.norm.weight.data.fill_(value)
    assert in_order(engine.generate([Row((11, 12))], None, Decoding(3, ()))) == [([], "invalid_logits")]


@needs_vnni
@torch.no_grad()
def test_the_shortlist_is_right_or_unsure():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 5001, bias=False)
    # More near copies of one token than the shortlist holds, and a channel that coarsens the rounding.
    layer.weight[100:200] = layer.weight[100] + 1e-4 * torch.randn(100, 64)
    hidden = torch.randn(900, 64)
    hidden[:300] += 30 * layer.weight[100]
    hidden[300:600, 0] *= 300
    found, expected = head.Shortlister(layer).best(hidden), layer(hidden).argmax(-1)
    is_sure = found != head.UNSURE
    assert found[is_sure].equal(expected[is_sure])
    assert not is_sure[(expected >= 100) & (expected < 200)].any()
    assert is_sure[600:].float().mean() > 0.9
