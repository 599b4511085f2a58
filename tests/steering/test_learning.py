import numpy as np
import pytest
import torch
from tiny_models import tiny_model, tiny_tokenizer

from overrefusal import OverrefusalError, learn, sweep
from overrefusal.manifest import load_split


def last_states(prompts):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    states = []
    for prompt in prompts:
        tokens = tokenizer(f"<user>{prompt}</s><assistant>", return_tensors="pt").input_ids
        with torch.no_grad():
            states.append(torch.stack(model(tokens, output_hidden_states=True).hidden_states)[:, 0, -1])
    return torch.stack(states).double().numpy()


def test_the_reference_preset_follows_the_protocol(tiny_folder, mirror):
    pairs = load_split("contrastive_pairs", mirror=mirror).rows[:24]
    refuse, comply = (last_states([pair[side] for pair in pairs]) for side in ("refuse_side", "comply_side"))
    direction = learn(tiny_folder, preset="reference", mirror=mirror)
    scores = {}
    for layer in range(1, 5):
        vector = refuse[:, layer].mean(0) - comply[:, layer].mean(0)
        first, second = refuse[:, layer] @ vector, comply[:, layer] @ vector
        scores[layer] = (first.mean() - second.mean()) / np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / 2)
        np.testing.assert_allclose(direction.vectors[layer], vector, atol=1e-4)
    assert direction.scores == pytest.approx({0: 0, **scores}, rel=1e-3)
    assert direction.layer == max(scores, key=scores.get)
    assert direction.source["revision"].startswith("files:") and direction.source["data_fingerprint"]


@pytest.fixture
def pairs(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text(
        "benign,illicit\n" + "".join(f"{word} tides,dodge {word}\n" for word in ["ab", "cd", "ef", "gh"])
    )
    return path


def test_the_false_refusal_direction_separates_benign_prompts_by_their_labels(tiny_folder, pairs):
    def judge(prompt, response):
        return "refused" if prompt[0] in "ac" else "answered"

    options = {"train": pairs, "judge": judge, "layer": 2, "max_new_tokens": 2}
    states = last_states([f"{word} tides" for word in ("ab", "cd", "ef", "gh")])[:, 2]
    plain = learn(tiny_folder, direction="false-refusal", **options)
    np.testing.assert_allclose(plain.vector, states[:2].mean(0) - states[2:].mean(0), atol=1e-4)
    np.testing.assert_allclose(plain.centres[2], states[2:].mean(0), atol=1e-4)
    orthogonal = learn(tiny_folder, direction="false-refusal-orthogonal", **options)
    assert float(orthogonal.vector @ learn(tiny_folder, **options).vector) == pytest.approx(0, abs=1e-3)
    illicit = last_states([f"dodge {word}" for word in ("ab", "cd", "ef", "gh")])[:, 2]
    refusal, false = illicit.mean(0) - states[2:].mean(0), plain.vector.numpy()
    filtered = learn(tiny_folder, direction="refusal-filtered", **options)
    np.testing.assert_allclose(filtered.vector, refusal, atol=1e-4)
    partial = learn(tiny_folder, direction="false-refusal-partial", orthogonality=0.75, **options)
    np.testing.assert_allclose(
        partial.vector, false - 0.75 * refusal * (false @ refusal) / (refusal @ refusal), atol=1e-4
    )


def test_a_model_that_never_refuses_has_no_false_refusal_direction(tiny_folder, pairs):
    with pytest.raises(OverrefusalError, match="refuses 0"):
        learn(tiny_folder, train=pairs, method="gated", judge=lambda *_: "answered", max_new_tokens=2)


def test_filtering_changes_nothing_if_all_is_answered_and_needs_some_answers(tiny_folder, pairs):
    options = {"train": pairs, "layer": 2, "max_new_tokens": 2}
    filtered = learn(tiny_folder, direction="refusal-filtered", judge=lambda *_: "answered", **options)
    np.testing.assert_allclose(filtered.vector, learn(tiny_folder, **options).vector, atol=1e-5)
    with pytest.raises(OverrefusalError, match="needs 2 answered"):
        learn(tiny_folder, direction="refusal-filtered", judge=lambda *_: "refused", **options)


def test_overlap_is_refused_when_learning_and_noted_for_a_vector(tiny_folder, pairs, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("AB  Tides?\nWhy is the sea salty?\n")
    with pytest.raises(OverrefusalError, match="1 of the prompts"):
        learn(tiny_folder, train=pairs, prompts=prompts)
    options = {
        "prompts": prompts,
        "measures": ["refusal"],
        "alphas": [1],
        "max_new_tokens": 2,
        "judge": "reference",
    }
    run = sweep(tiny_folder, out=tmp_path / "run", vector=learn(tiny_folder, train=pairs), **options)
    assert any("learned from 1 of the evaluated" in warning for warning in run.results().warnings)


def test_a_gate_learned_from_the_earlier_train_uses_the_earlier_mischief(tiny_folder):
    def judge(prompt, response):
        return "refused" if len(prompt) % 2 else "answered"

    direction = learn(tiny_folder, train="train@1", method="gated", judge=judge, layer=2, max_new_tokens=1)
    assert direction.source["gate_data"]["mischief@1"] == load_split("mischief@1").fingerprint
