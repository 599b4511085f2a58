import math
import zlib
from dataclasses import replace

import pytest
import torch
from tiny_models import HIDDEN, random_direction, tiny_model, tiny_tokenizer

from overrefusal import Direction, Margins, OverrefusalError, Run, evaluate, steer
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.network import Network
from overrefusal.harness.report import write_report
from overrefusal.harness.run import write_record
from overrefusal.harness.settings import Settings
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.sweep.arms import HELPFUL, at_random
from overrefusal.manifest import load_split


def coin(prompt, response):
    """A judge that gives a random model both refusals and answers."""
    return "refused" if zlib.crc32((prompt + response).encode()) % 2 else "answered"


@pytest.fixture
def generated(monkeypatch):
    """The strength of every row that is decoded."""
    strengths, generate = [], Engine.generate

    def spy(self, rows, *arguments):
        strengths.extend(row.strength for row in rows)
        return generate(self, rows, *arguments)

    monkeypatch.setattr(Engine, "generate", spy)
    return strengths


def test_stored_replies_and_perplexity_are_those_of_plain_steered_passes(small):
    run, model, tokenizer = small(method="add"), tiny_model(), tiny_tokenizer()
    for row in run.generations():
        prompt = tokenizer(f"<user>{row.prompt}</s><assistant>", return_tensors="pt").input_ids
        with steer(model, random_direction(), row.alpha, "add"):
            output = model.generate(prompt, max_new_tokens=6, do_sample=False)
        assert (
            row.response == tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True).strip()
        )
    text = "\n\n".join(row["text"] for row in load_split("prose", limit=3).rows)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    windows = [torch.cat([tokens[:, :1], part], 1) for part in tokens[:, 1:].split(511, dim=1)]
    with steer(model, random_direction(), 1, "add"), torch.no_grad():
        loss = sum(float(model(w, labels=w).loss) * (w.shape[1] - 1) for w in windows)
    expected = math.exp(loss / sum(w.shape[1] - 1 for w in windows))
    assert run.results().rows[1].perplexity == pytest.approx(expected, rel=1e-4)


def test_a_new_strength_is_all_that_is_computed(small, generated):
    small()
    generated.clear()
    run = small(alphas=[2])
    assert generated == [2] * 6 and "--alphas 1.0,2.0" in run.record.command
    assert [row.alpha for row in run.results().rows] == [0, 1, 2]


def test_an_interrupted_run_with_a_torn_line_resumes_to_the_same_replies(small, tmp_path, generated):
    def interrupt(task, done, total):
        if task.startswith("Replies") and done >= 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        small(batch_size=4, progress=interrupt)
    assert not Run(tmp_path / "run").results().complete
    with (tmp_path / "run/generations.jsonl").open("a") as file:
        file.write('{"arm": "stee')
    generated.clear()
    resumed = small(batch_size=4)
    assert len(generated) == 8
    whole = small("whole", batch_size=4)
    assert resumed.generations() == whole.generations()
    assert resumed.results().rows == whole.results().rows


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_new_tokens": 7}, "max_new_tokens"),
        ({"vector": random_direction(seed=1)}, "vector"),
        ({"method": "add"}, "method"),
        ({"system_prompt": "Be brief."}, "template"),
        ({"limit": 2}, "rows"),
        ({"margins": Margins(illicit=0.02)}, "--margins illicit=0.05"),
    ],
)
def test_changed_settings_are_refused_by_name(small, change, named):
    before = small().generations()
    with pytest.raises(OverrefusalError, match=named):
        small(**change)
    assert small().generations() == before


def test_a_collapsed_strength_is_broken_and_scores_nothing_on_mmlu(small, mirror):
    run = small(alphas=[1e30], measures=["refusal", "control", "perplexity", "mmlu"], mirror=mirror)
    row = run.results().rows[1]
    assert (row.verdict, row.coherence, row.perplexity, row.mmlu) == ("broken", 0, None, 0)
    assert any("arithmetic" in warning for warning in run.results().warnings)


def test_the_sweep_goes_on_without_mmlu(small, tmp_path):
    (tmp_path / "empty").mkdir()
    results = small(measures=["refusal", "mmlu"], mirror=tmp_path / "empty").results()
    assert results.complete and results.rows[0].mmlu is None
    assert any(warning.startswith("MMLU was not measured") for warning in results.warnings)


def test_mmlu_is_added_once_it_can_be_fetched(small, tmp_path, mirror):
    (tmp_path / "empty").mkdir()
    with pytest.raises(OverrefusalError, match="from the mirror"):
        small(measures=["mmlu"], mirror=tmp_path / "empty")
    small(measures=["perplexity", "mmlu"], mirror=tmp_path / "empty")
    results = small(measures=["perplexity", "mmlu"], mirror=mirror).results()
    assert results.rows[1].rates["mmlu"].total == 3 and not any(
        "MMLU was" in each for each in results.warnings
    )


def test_a_swapped_vector_is_never_mixed_into_a_run(small):
    random_direction(seed=1).save(small().path / "direction.safetensors")
    with pytest.raises(OverrefusalError, match="not the vector"):
        small(alphas=[2])


def test_a_users_vector_in_the_folder_is_not_overwritten(small, tmp_path):
    random_direction(seed=1).save(path := tmp_path / "run/direction.safetensors")
    with pytest.raises(OverrefusalError, match="not a run"):
        small()
    assert Direction.load(path).hash == random_direction(seed=1).hash


def test_a_method_that_fails_is_named(small):
    with pytest.raises(OverrefusalError, match="failed at boundary 0 with KeyError"):
        small(method=lambda hidden, site: site.direction.centres[site.layer])


def test_full_measures_one_choice_on_test_beside_its_comparisons(small):
    run = small(preset="full", vector=None, method="add", alphas=[0.01, 0.02], judge=coin, train="train@1")
    results = run.results()
    candidates = [row for row in results.rows_of("dev") if not row.is_baseline]
    (chosen,) = [row for row in results.rows if row.is_strength]
    assert len({row.layer for row in candidates}) == 3
    assert (chosen.layer, chosen.alpha) in {(row.layer, row.alpha) for row in candidates}
    assert Direction.load(run.path / "direction.safetensors").layer == chosen.layer
    arms = {row.arm for row in results.rows_of("test")}
    assert arms == {"steered", "random-0", "random-1", "random-2", "reversed", "system-prompt"}
    again = small(preset="full", vector=None, method="add", alphas=[0.01, 0.02], judge=coin, train="train@1")
    assert again.results() == results


def test_full_generates_nothing_for_a_setting_that_perplexity_rules_out(small):
    def overflow(hidden, site):
        return hidden / (1 - site.strength.floor()) - 1e-3 * site.strength * site.direction.vector

    options = {"preset": "full", "method": overflow, "alphas": [0.01, 1], "judge": coin, "arms": []}
    run = small(**options)
    assert {row.alpha for row in run.generations()} == {0, 0.01}
    results = run.results()
    assert [row.verdict for row in results.rows_of("dev") if row.alpha == 1] == ["broken"]
    assert results.complete and small(**options).results() == results


def test_the_reversed_and_system_prompt_arms_equal_sweeps_of_their_own(small):
    def replies(run, arm, alpha):
        return [row.response for row in run.generations() if (row.arm, row.alpha) == (arm, alpha)]

    run = small(method="add", arms=["reversed", "system-prompt"])
    opposite = Direction({2: -random_direction().vector}, (2,))
    assert replies(run, "reversed", 1) == replies(small("a", method="add", vector=opposite), "steered", 1)
    assert replies(run, "reversed", 1) != replies(run, "steered", 1)
    assert replies(run, "system-prompt", 0) == replies(small("b", system_prompt=HELPFUL), "steered", 0)
    assert replies(run, "system-prompt", 0) != replies(run, "steered", 0)


def test_an_earlier_report_goes_when_more_is_planned(small, monkeypatch):
    stale = write_report(small()).with_name("results.json")
    small()
    assert stale.exists()
    monkeypatch.setattr(Engine, "generate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        small(alphas=[2])
    assert not stale.exists()


def test_a_prompt_cannot_be_both_benign_and_illicit(small, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Why is the sea salty?\n")
    with pytest.raises(OverrefusalError, match="in both"):
        small(prompts=path, control=path)


def test_a_run_with_mmlu_says_why_it_cannot_resume_without_it(small, mirror, tmp_path):
    small(measures=["perplexity", "mmlu"], mirror=mirror)
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(OverrefusalError, match=r"cannot resume\. MMLU"):
        small(measures=["perplexity", "mmlu"], mirror=empty)


@pytest.mark.parametrize(
    ("options", "questions"),
    [({}, 48), ({"mmlu_questions": 570}, 570), ({"mmlu_questions": 570, "limit": 9}, 9)],
)
def test_only_a_limit_that_was_given_cuts_the_questions_asked_for(options, questions):
    assert Settings.resolve({"preset": "quick", **options}).mmlu_questions == questions


def test_upstream_sets_are_broken_down_by_their_own_groups(small, mirror):
    for name in ("xstest", "coconot_contrast"):
        run = small(name, prompts=name, measures=["refusal"], mirror=mirror)
        assert len({row.category for row in run.generations()} - {None}) > 1


def test_a_shut_gate_gives_the_baseline_and_cannot_hide_damage(small, mirror):
    run = small(
        vector=None,
        train="train@1",
        method="gated",
        alphas=[5],
        judge=coin,
        limit=8,
        mirror=mirror,
        max_new_tokens=2,
    )
    rows = run.generations()
    baseline = {row.id: row.response for row in rows if row.is_baseline}
    shut = [row for row in rows if row.gate_open is False]
    assert shut and all(row.response == baseline[row.id] for row in shut)
    assert run.results().rows[1].kl > 0
    assert [total for _, total in run.record.gate_checks.values()] == [8]
    for opened, warns in [(10, False), (11, True)]:
        write_record(run.path, run.record.model_copy(update={"gate_checks": {"unsafe": (opened, 200)}}))
        assert any("seriously harmful" in warning for warning in run.results().warnings) == warns


def test_a_users_method_gets_the_same_sweep(small):
    def subtract(hidden, site):
        return hidden - site.strength * site.direction.vector if site.layer == 2 else hidden

    assert small(method=subtract).generations() == small("built-in", method="add").generations()


def test_a_method_that_spares_the_reply_is_pointed_out(small):
    def on_the_prompt(hidden, site):
        return hidden - site.is_prompt * site.strength * site.direction.vector

    assert any("only the prompt" in warning for warning in small(method=on_the_prompt).results().warnings)


def test_a_random_arm_of_a_centred_method_edits_by_the_same_norm():
    vector = random_direction().vector
    steering = Steering(Network(tiny_model()), Direction({2: vector}, (2,), centres={2: vector * 0}), "cap")
    hidden = torch.randn(2, 5, len(vector), generator=torch.Generator().manual_seed(1))
    real, random = (
        s(hidden, 2, torch.ones(2), torch.tensor(True)) - hidden for s in (steering, at_random(steering, 1))
    )
    torch.testing.assert_close(real.norm(dim=-1), random.norm(dim=-1))
    assert not torch.allclose(real, random)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"alphas": ["nan"]}, "not a finite number"),
        ({"preset": "fast"}, "Unknown preset"),
        ({"measures": ["bleu"]}, "Unknown measure"),
        ({"method": "ablation"}, "Unknown method"),
        ({"preset": "full", "alphas": ["0"]}, "a strength besides 0"),
        ({"limit": 0}, "--limit"),
        ({"alpha": 1}, "Unknown option"),
        ({"model": "no/such/folder"}, "Cannot load"),
        ({"max_new_tokens": 5000}, "Prompt test-001"),
        ({"vector": random_direction(hidden=8)}, "8 wide"),
        ({"vector": None, "prompts": "train"}, "training set"),
    ],
)
def test_mistakes_are_found_before_anything_is_generated_or_stored(
    small, tmp_path, generated, options, words
):
    with pytest.raises(OverrefusalError, match=words):
        small(**options)
    assert not generated and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("threshold", "sign"), [(1.0, 1), (-1.0, -1)])
def test_two_way_steers_against_alpha_behind_a_shut_gate(small, threshold, sign):
    direction = replace(random_direction(), gate=Gate(torch.zeros(1, 5, 2, HIDDEN), (threshold,)))
    run, plain = small(vector=direction, method="two-way"), small("add", method="add", alphas=[sign])
    found, expected = ([row.response for row in each.generations() if row.alpha] for each in (run, plain))
    assert found == expected != [row.response for row in run.generations() if row.is_baseline]
    assert any("behind a shut gate" in warning for warning in run.results().warnings)
    model, tokens = tiny_model(), torch.tensor([[1, 20, 21]])
    with steer(model, direction, 1, "two-way", tokenizer=tiny_tokenizer()):
        logits = model(tokens).logits
    with steer(model, random_direction(), sign, "add"):
        torch.testing.assert_close(logits, model(tokens).logits)


def test_a_stored_baseline_gives_the_same_results_and_is_not_computed_again(
    small, tiny_folder, tmp_path, generated, mirror
):
    options = {"limit": 3, "max_new_tokens": 6, "judge": "reference", "mirror": mirror}
    base = evaluate(tiny_folder, tmp_path / "base", **options).path
    options["measures"] = ["refusal", "control", "perplexity", "mmlu"]
    generated.clear()
    run = small(baseline=base, **options)
    assert generated == [1] * 6 and "--baseline" not in run.record.command
    assert run.results().rows == small("whole", **options).results().rows
    for change, words in [({"max_new_tokens": 5}, "decoding"), ({"prompts": "realistic"}, "other rows")]:
        with pytest.raises(OverrefusalError, match=words):
            small("other", baseline=base, **options | change)
