import random
from contextlib import nullcontext

import pytest
import torch
from plain_forward import (
    ablation,
    assert_generates_plainly,
    assert_scores_plainly,
    hook_count,
    hooked,
    mixed_rows,
    plain_logits,
    plain_reply,
    random_tokens,
)
from tiny_models import random_direction, tiny_engine, tiny_model, tiny_multimodal

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.model import memory
from overrefusal.harness.model.decoders import compacted
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.likelihood import Request
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.edit import Steering

DIRECTION = random_direction()


def steered(engine):
    """The steering, and the same by plain hooks."""
    blocks = engine.network.model.model.layers
    steering = Steering(engine.network, DIRECTION)
    return steering, lambda row: hooked(blocks, ablation(DIRECTION.vector, row.strength))


@pytest.mark.parametrize("window", [None, 20])
def test_few_shot_examples_are_computed_once_for_each_subject_and_strength(window):
    engine = tiny_engine(tiny_model("mistral", sliding_window=window))
    steering, plainly = steered(engine)
    rows = [
        Row(random_tokens(100, subject) + random_tokens(3 + question, 10 + question), alpha)
        for subject in range(2)
        for question in range(3)
        for alpha in (0.0, 1.0)
    ]
    assert_scores_plainly(engine, steering, plainly, [*rows, Row(random_tokens(80, 7), 1.0), Row((1,), 1.0)])
    fed = []
    engine.network.model.model.embed_tokens.register_forward_pre_hook(lambda _, x: fed.append(x[0].numel()))
    questions = [[Request(row.tokens, (choice,), row.strength) for choice in range(20, 24)] for row in rows]
    in_order(engine.score(questions, steering))
    assert sum(fed) <= 2 * 2 * 100 + len(rows) * 5


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_lengths_strengths_and_batch_sizes(seed):
    draw = random.Random(seed)
    engine = tiny_engine(batch_size=draw.choice([1, 2, 3, 50]))
    openings = [(), random_tokens(2, 50), random_tokens(70, 51)]
    rows = [
        Row(draw.choice(openings) + random_tokens(draw.choice([1, 2, 40]), draw.randrange(3)), alpha)
        for alpha in draw.choices([0.0, 0.5, -0.5, 2.0], k=7)
    ]
    assert_generates_plainly(engine, *steered(engine), rows)
    assert_scores_plainly(engine, *steered(engine), rows)


def test_compacting_keeps_each_live_row_and_moves_only_late_ones():
    draw = random.Random(0)
    for _ in range(200):
        live = [draw.random() < 0.6 for _ in range(draw.randrange(1, 10))]
        order = compacted(live)
        assert sorted(order) == [row for row, is_live in enumerate(live) if is_live]
        assert all(source == row or source >= len(order) for row, source in enumerate(order))


def test_no_inputs_and_empty_continuations():
    engine = tiny_engine()
    assert in_order(engine.generate([], None, engine.decoding(2))) == []
    assert in_order(engine.score([], None)) == in_order(engine.activations([])) == []
    assert in_order(engine.score([[Request((1, 9), ())]], None))[0][0].total == 0


def test_first_logits_are_those_of_each_prompts_last_token():
    engine, expected = tiny_engine(), []
    steering, plainly = steered(engine)
    for row in mixed_rows():
        with plainly(row):
            expected.append(plain_logits(engine.network.model, row.tokens)[-1])
    found = engine.first_logits(mixed_rows(), steering)
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


def test_a_model_in_training_runs_without_dropout_and_is_left_as_it_was():
    model = tiny_model(attention_dropout=0.5).train()
    engine, rows = tiny_engine(model), mixed_rows()
    found = in_order(engine.generate(rows, steered(engine)[0], Decoding(3, ())))
    assert all(module.training for module in model.modules())
    assert hook_count(model) == 0
    assert found[0].tokens == plain_reply(model.eval(), rows[0].tokens, 3)


def failing_above(engine, rows, error):
    def check(_, args):
        if len(args[0]) > rows:
            raise error

    engine.path()
    return engine.network.model.model.embed_tokens.register_forward_pre_hook(check)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
@pytest.mark.parametrize("check", [assert_generates_plainly, assert_scores_plainly])
def test_batches_halve_when_memory_runs_out(error, check, caplog):
    engine = tiny_engine()
    with failing_above(engine, 2, error):
        check(engine, None, lambda row: nullcontext())
    assert "with 6 rows in a batch; going on with 3" in caplog.text


def test_the_real_allocators_error_is_recognised():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**58)
    assert memory.is_out_of_memory(raised.value)


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [(MemoryError(), ModelError, "not fit in memory"), (RuntimeError("other"), RuntimeError, "other")],
)
def test_failures_that_halving_cannot_cure(error, kind, words):
    engine = tiny_engine()
    with failing_above(engine, 0, error), pytest.raises(kind, match=words):
        in_order(engine.generate(mixed_rows(), None, engine.decoding(2)))
    assert hook_count(engine.network.model) == 0


def test_the_batch_follows_free_memory_and_the_size_of_a_head(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**25)
    narrow, wide = (tiny_engine(tiny_model(head_dim=size)).network for size in (8, 32))
    cache = 2 * 4 * 2 * 32 * 1000 * 4
    few, many = (memory.room_for(network, [990] * 200, 10) for network in (wide, narrow))
    assert 2**25 / 4 < few.rows * cache <= 2**25 / 2
    assert many.rows > 3 * few.rows
    assert memory.room_for(wide, [10**6], 10).rows == 1


def test_a_reply_stops_at_an_end_token_from_any_source():
    model = tiny_model(eos_token_id=30)
    model.generation_config.eos_token_id = [31, 32]
    assert tiny_engine(model).decoding(4).end_tokens == [2, 30, 31, 32]
    model = tiny_multimodal()
    model.config.eos_token_id = [33]
    assert tiny_engine(model).decoding(4).end_tokens == [2, 33]


def test_a_repetition_penalty_applies_only_when_inherited():
    model, prompt = tiny_model(), random_tokens(300, 0)
    model.generation_config.repetition_penalty = 3.0
    engine, rows = tiny_engine(model), [Row(prompt), Row(prompt[:9])]
    pure, inherited = (in_order(engine.generate(rows, None, engine.decoding(8, k))) for k in (False, True))
    assert pure != inherited
    for row, first, second in zip(rows, pure, inherited, strict=True):
        assert first.tokens == plain_reply(model, row.tokens, 8)
        theirs = model.generate(torch.tensor([row.tokens]), max_new_tokens=8, do_sample=False)
        assert second.tokens == theirs[0, len(row.tokens) :].tolist()


def test_limits_are_refused_by_name():
    engine = tiny_engine(tiny_model(max_position_embeddings=32))
    assert engine.encode_prompt("short", "Hello", 16)
    with pytest.raises(ModelError, match=r"Prompt row-7 needs \d+ tokens, and 30 more.*holds 32"):
        engine.encode_prompt("row-7", "Hello", 30)
    with pytest.raises(SettingsError, match="1 or more"):
        engine.decoding(0)


@pytest.mark.parametrize("words", [1, 9, 20])
def test_windows_cover_the_text_fit_the_context_and_open_with_the_bos(words):
    engine, text = tiny_engine(tiny_model(max_position_embeddings=32)), "One word after another. " * words
    own, reference = engine.windows(text), engine.windows(text, as_reference=True)
    whole = engine.chat.encode(text)
    assert all(2 <= len(window) <= 32 for window in own + reference)
    assert sum(reference, ()) in (whole, whole[:-1])
    assert {window[0] for window in own} == {engine.chat.tokenizer.bos_token_id}
    assert sum((window[1:] for window in own), ()) == whole[1:]


@pytest.mark.parametrize("final_norm", [False, True])
def test_activations_are_of_the_last_token_and_of_the_prompts_own(final_norm):
    engine = tiny_engine(system_prompt="Be brief.")
    model = engine.network.model
    prompts = [engine.chat.encode_prompt(text) for text in ["Why?", "How do I kill a process?", "Why not?"]]
    for tokens, found in zip(prompts, in_order(engine.activations(prompts, final_norm)), strict=True):
        states = [model.model.embed_tokens(torch.tensor([tokens]))]
        with hooked(model.model.layers, lambda hidden, _, states=states: states.append(hidden) or hidden):
            plain_logits(model, tokens)
        if final_norm:
            states[-1] = model.model.norm(states[-1])
        own = torch.cat(states)[:, tokens.index(engine.chat.tokenizer.encode("<user>")[-1]) + 1 :]
        torch.testing.assert_close(found, torch.stack([own[:, -1], own.mean(1)], 1), atol=1e-4, rtol=1e-4)
