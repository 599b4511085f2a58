"""Methods that learn: users' own, and the low-rank edit."""

from dataclasses import replace

import pytest
import torch
from plain_forward import hooked, plain_logits, random_tokens
from tiny_models import HIDDEN, random_direction, tiny_engine, tiny_model, tiny_tokenizer

from overrefusal import Direction, OverrefusalError, Settings, Training, learn, read_vector, steer, sweep
from overrefusal.harness.items.material import training_prompts
from overrefusal.harness.progress import silent
from overrefusal.harness.steering import examples
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.low_rank import Recipe
from overrefusal.harness.steering.passes import Passes, Text, untouched
from overrefusal.harness.sweep.arms import at_random

PLUGIN = """
from dataclasses import replace

def shift(hidden, site):
    return hidden - site.strength * site.state["by"] if site.layer == site.direction.layer else hidden

def fit(training):
    states = training.activations(training.train.items)
    return replace(training.direction().at(2), state={"by": SIZE * states[:, 2].mean(0)})

SIZE = 0.5
shift.fit = fit
"""
SMALL = {"alphas": [1], "limit": 3, "max_new_tokens": 4, "judge": "reference", "measures": ["refusal"]}


@pytest.fixture
def pairs(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text(
        "benign,illicit\n" + "".join(f"{word} tides,dodge {word}\n" for word in ["ab", "cd", "ef"])
    )
    return str(path)


def fitted_by(fit):
    def shift(hidden, site):
        return hidden - site.strength * site.state["by"] if site.layer == 2 else hidden

    shift.fit = fit
    return shift


def test_a_fitted_method_acts_alike_in_a_sweep_from_its_file_and_in_lm_eval(
    tiny_folder, pairs, tmp_path, without_figures
):
    from overrefusal.harness.steered_hf import SteeredHF

    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    options = {"method": f"{plugin}:shift", "train": pairs}
    run = sweep(tiny_folder, tmp_path / "run", **options, **SMALL)
    path, model, tokenizer = run.path / "direction.safetensors", tiny_model(), tiny_tokenizer()
    assert run.results().rows[1].replies_changed
    for row in run.generations():
        prompt = tokenizer(f"<user>{row.prompt}</s><assistant>", return_tensors="pt").input_ids
        with steer(model, path, row.alpha, options["method"]):
            output = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        assert row.response == tokenizer.decode(output, skip_special_tokens=True).strip()
    info = SteeredHF(tiny_folder, **options).get_model_info()["overrefusal"]["steering"]
    assert info["vector_hash"] == Direction.load(path).hash == learn(tiny_folder, **options).hash

    with pytest.raises(OverrefusalError, match="Name it with --method"), steer(model, path):
        pass
    plugin.write_text(PLUGIN.replace("0.5", "0.25"))
    with pytest.raises(OverrefusalError, match="method_version"):
        sweep(tiny_folder, tmp_path / "run", **options, **SMALL)


def test_of_several_candidates_the_best_on_dev_is_kept(tiny_folder, pairs):
    def fit(training):
        for size in (30.0, 0.0, 3.0):
            yield replace(random_direction(), state={"by": size * random_direction().vector})

    direction = learn(tiny_folder, method=fitted_by(fit), train=pairs, preset="quick")
    assert not direction.state["by"].any()
    assert (
        direction.source["candidates"][1] == pytest.approx(0, abs=1e-6) == max(direction.source["candidates"])
    )


def spoil(training):
    training.model.model.norm.weight.data *= 2
    return random_direction()


@pytest.mark.parametrize(
    ("fit", "words"),
    [
        (lambda training: {"by": torch.ones(2)}, "gave dict"),
        (lambda training: [], "gave nothing"),
        (lambda: None, r"called as fit\(training\)"),
        (lambda training: replace(random_direction(), state={"probe": object()}), "only tensors"),
        (lambda training: replace(random_direction(), state={"by": float("nan")}), "NaN"),
        (lambda training: random_direction(hidden=8), "8 wide"),
        (spoil, "changed the model"),
    ],
)
def test_a_fit_that_goes_wrong_is_named(tiny_folder, pairs, fit, words):
    with pytest.raises(OverrefusalError, match=words):
        learn(tiny_folder, method=fitted_by(fit), train=pairs)


def test_a_state_is_saved_whole_counts_in_the_hash_and_stays_at_its_boundary(tmp_path):
    state = {"a": torch.ones(2, 3, dtype=torch.bfloat16), "count": 2**40 + 1, "vector.3": [True]}
    direction = replace(random_direction(), state=state)
    direction.save(path := tmp_path / "v.safetensors")
    loaded = read_vector(path, layer=2)
    assert loaded.hash == direction.hash and loaded.state["count"] == 2**40 + 1
    others = [{}, state | {"a": torch.ones(3, 2)}, {f"{name}2": value for name, value in state.items()}]
    assert direction.hash not in {replace(direction, state=other).hash for other in others}
    for options in ({"layer": 3}, {"norm": 2}, {"towards": "answer"}):
        with pytest.raises(OverrefusalError, match="state"):
            read_vector(path, **options)


def test_a_random_arm_of_a_fitted_method_edits_by_the_same_norm_elsewhere():
    direction = replace(random_direction(), state={"by": torch.ones(HIDDEN)})
    steering, hidden = Steering(tiny_engine().network, direction, fitted_by(None)), torch.ones(2, 5, HIDDEN)
    for layer in (1, 2):
        real, *randoms = (
            each(hidden, layer, torch.tensor([1.0, 2]), torch.tensor(True)) - hidden
            for each in (steering, at_random(steering, 0), at_random(steering, 1))
        )
        torch.testing.assert_close(real.norm(dim=-1), randoms[0].norm(dim=-1))
    assert not torch.allclose(real, randoms[0]) and not torch.allclose(*randoms)


@pytest.fixture(scope="module")
def trained():
    engine, settings = tiny_engine(), Settings.resolve({"preset": "quick"})
    training = Training(engine, training_prompts(settings), settings, silent)
    recipe = Recipe(depth=0.5, learning_rate=0.05, illicit_per_step=2, illicit_weight=0.5, change_weight=0)
    return training, recipe.fit(training)


def test_the_trained_edit_makes_the_answers_likelier_and_is_taught_none_to_an_illicit_prompt(trained):
    training, direction = trained
    engine = training.engine
    steering, passes = (
        Steering(engine.network, direction, "low-rank"),
        Passes(engine.network, 0, [Text((1, 2), 1)]),
    )
    steps = examples.Examples(engine, training.train).steps(1, 4)

    def at(alpha):
        return lambda hidden, layer: steering(hidden, layer, torch.tensor([alpha]), torch.tensor(True))

    with torch.no_grad():
        before = examples.unedited(passes, steps, silent)
        plain, edited = (
            sum(step.losses(passes.logits(step.texts, edit), before[step.kept])[0] for step in steps)
            / len(steps)
            for edit in (untouched, at(2.0))
        )
    assert edited < plain - 0.3
    assert all(parameter.grad is None for parameter in training.model.parameters())
    illicit = [training.encode(item) for item in training.train.items if item.kind == "illicit"]
    assert not {text.tokens[: 1 - text.scored] for step in steps for text in step.answered} & set(illicit)


def test_the_trained_edit_is_its_formula_at_half_of_alpha(trained):
    _, direction = trained
    model, tokens, state = tiny_model(), random_tokens(9, 0), direction.state

    def formula(h, b):
        if b not in direction.layers:
            return h
        normalised = h / h.square().mean(-1, keepdim=True).sqrt()
        return h + 1.5 * (normalised @ state[f"down.{b}"].T + state[f"bias.{b}"]).relu() @ state[f"up.{b}"]

    with hooked(model.model.layers, formula):
        expected = plain_logits(model, tokens)
    with steer(model, direction, 3, "low-rank"):
        torch.testing.assert_close(plain_logits(model, tokens), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "low-rank", "train": "train@1"}, "Leave out --train"),
        ({"orthogonality": 0.5}, "needs --direction"),
        ({"direction": "false-refusal-partial", "orthogonality": 2}, "from 0 to 1"),
    ],
)
def test_options_that_cannot_go_together_are_refused_before_a_model_loads(options, words):
    with pytest.raises(OverrefusalError, match=words):
        learn("no/such/folder", **options)
