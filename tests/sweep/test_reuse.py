"""A sweep never takes another method's rows for its own, and says what is amiss with a vector."""

from dataclasses import replace

import pytest
import torch
from tiny_models import HIDDEN, random_direction, tiny_model, tiny_tokenizer

from overrefusal import learn
from overrefusal.errors import RunError
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.shortlist import SCORE_NAME


def test_a_changed_tensor_or_buffer_does_not_resume(small):
    def run():
        return small(model=model, tokenizer=tiny_tokenizer(), method=lambda h, site: h + shift).generations()

    shift, model = torch.ones(HIDDEN), tiny_model()
    assert run() == run()
    for changed, name in [(shift, "method_version"), (model.model.rotary_emb.inv_freq, "revision")]:
        changed *= 2
        with pytest.raises(RunError, match=name):
            run()


def test_a_judge_that_cannot_be_fingerprinted_runs_once_and_says_why(small):
    labels = ("answered" for _ in range(99))
    small(judge=lambda prompt, response: next(labels))
    with pytest.raises(RunError, match=r"cannot resume.*holds a generator"):
        small(judge=lambda prompt, response: next(labels))


def test_the_record_notes_a_gate_under_another_system_prompt(small):
    gate = Gate(torch.zeros(1, 5, 2, HIDDEN), (1.0,), "<s><user>{prompt}</s><assistant>")
    vector = replace(random_direction(), method="gated", centres={2: torch.zeros(HIDDEN)}, gate=gate)
    notes = small(vector=vector, system_prompt="Be brief.", mirror=".").record.notes
    assert any("learned under another template or system prompt" in note for note in notes)


@pytest.mark.parametrize("thinks_again", [False, True])
def test_a_boundary_is_never_chosen_by_the_chance_of_a_thoughts_first_token(thinks_again, caplog):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    think, assistant = tokenizer.convert_tokens_to_ids(["<think>", "<assistant>"])

    def think_first(_, __, inputs, output):
        if thinks_again or inputs["input_ids"][0, -1] == assistant:
            output.logits[:, -1, think] += 100

    model.register_forward_hook(think_first, with_kwargs=True)
    direction = learn(model, tokenizer=tokenizer, train="train@1", fast_path="off")
    assert (direction.source["score"] != SCORE_NAME) == ("separates" in caplog.text) == thinks_again
    assert direction.scores[direction.layer] == max(direction.scores.values())
