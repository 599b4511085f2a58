import math

import pytest
import torch
from tiny_models import HIDDEN, tiny_engine

from overrefusal.harness.steering import gate
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.groups import SAMPLE, Group
from overrefusal.harness.steering.separation import cohens_d, difference_of_means, orthogonal


def test_a_gate_opens_on_unseen_benign_prompts_and_on_few_deceitful_or_harmful_ones():
    generator = torch.Generator().manual_seed(0)

    def states(deceit=0, harm=0):
        drawn = 50 + torch.randn(200, 6, 2, 4, generator=generator) + torch.tensor([0, deceit, harm, 0])
        drawn[..., 0] = 7  # A feature that never varies.
        return drawn

    train, mischief, dev = (
        gate.Examples(states(), states(**shift)) for shift in ({"deceit": 4}, {"harm": 4}, {"deceit": 4})
    )
    fitted = gate.fit_gate(train, mischief, dev)

    def opened(prompts):
        return sum(gate.is_open(fitted, each) for each in prompts) / len(prompts)

    assert opened(dev.illicit) <= gate.ILLICIT_OPENINGS
    assert opened(states(harm=4)) < 0.01
    assert opened(states()) == pytest.approx(gate.BENIGN_OPENINGS, abs=0.07)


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
