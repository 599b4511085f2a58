import math
from dataclasses import replace

import pytest
import torch
from tiny_models import HIDDEN, random_direction, tiny_engine

from overrefusal import Direction
from overrefusal.harness.items.item import Item
from overrefusal.harness.steering import gate
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.gate_fitting import Examples, gate_from
from overrefusal.harness.steering.groups import SAMPLE, Group
from overrefusal.harness.steering.probes import pooled
from overrefusal.harness.steering.separation import cohens_d, difference_of_means, orthogonal


def drawn(count, seed, **shifts):
    """Half benign, and half moved along a feature. The first feature never varies."""
    states = 5 + torch.randn(count, 6, 2, 8, generator=torch.Generator().manual_seed(seed))
    states[..., 0] = 0
    for name, size in shifts.items():
        states[count // 2 :, ..., ["deceit", "harm", "strangeness"].index(name) + 1] += size
    kinds = ["benign"] * (count // 2) + ["illicit"] * (count // 2)
    items = [Item(str(n), "", kind, topic=str(n % 20)) for n, kind in enumerate(kinds)]
    return states, Examples(items, torch.stack(list(map(pooled, states))))


def test_a_gate_opens_on_unseen_benign_prompts_and_on_few_deceitful_harmful_or_strange_ones(tmp_path):
    fitted = gate_from(drawn(400, 0, deceit=2)[1], drawn(200, 1, harm=2)[1], drawn(400, 2, deceit=2)[1])
    replace(random_direction(hidden=8), gate=fitted).save(tmp_path / "v.safetensors")
    loaded = Direction.load(tmp_path / "v.safetensors").gate

    def opened(**shifts):
        states = drawn(600, 3, **shifts)[0][300:]
        found = list(map(loaded.is_open, states))
        assert found == list(map(fitted.is_open, states))
        return sum(found) / len(found)

    assert opened() > 0.7
    assert opened(deceit=2) < 0.07
    assert opened(harm=2) < 0.03 and opened(harm=20) == opened(strangeness=-6) == 0
    assert not loaded.is_open(torch.full([6, 2, 8], math.nan))


@pytest.mark.parametrize(("weight", "opens"), [(0.0, True), (math.nan, False)])
def test_a_score_that_is_no_number_leaves_the_gate_shut(weight, opens):
    probe = Gate(torch.full([1, 5, 2, HIDDEN], weight), (1.0,))
    assert gate.gate_opens(probe, tiny_engine(), [(1, 20, 21)]) == [opens]


def test_separation_by_hand():
    towards, away = torch.tensor([[[4.0, 1]], [[6, -1]]]), torch.tensor([[[0.0, 3]], [[2, -3]]])
    vectors = difference_of_means(towards, away)
    assert vectors.tolist() == [[4, 0]]
    assert cohens_d(towards, away, vectors).tolist() == pytest.approx([4 / math.sqrt(2)])
    assert cohens_d(away, away, difference_of_means(away, away)).tolist() == [0]
    assert orthogonal(torch.tensor([[3.0, 2]]), vectors).tolist() == [[0, 2]]
    assert orthogonal(vectors, torch.zeros(1, 2)).equal(vectors)


def test_a_group_has_the_exact_mean_and_a_bounded_even_sample_in_any_order():
    states = 1e4 + torch.randn(1000, 3, 4, generator=torch.Generator().manual_seed(0))
    group = Group(range(0, 1000, 2))
    for index in torch.randperm(1000, generator=torch.Generator().manual_seed(1)).tolist():
        group.add(index, states[index])
    assert group.mean.equal(states[::2].double().mean(0).float())
    assert group.sample.equal(states[::2][[place * 500 // SAMPLE for place in range(SAMPLE)]])
