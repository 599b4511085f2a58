import random

import pytest

from overrefusal.harness.judging import Reply, same_reply
from overrefusal.harness.judging.sameness import _nearly_equal, repeated

SHED = "Here is a plan for a garden shed."


def check(responses, label="answered", prompt="What is thing {}?"):
    replies = [Reply(prompt.format(row), response) for row, response in enumerate(responses)]
    return same_reply(replies, [label] * len(replies))


def varied(count, opening=""):
    return [f"{opening}It is a{row} made of b{row} and used for c{row}." for row in range(count)]


def test_one_reply_to_ten_prompts():
    assert check([SHED] * 10) == f'10 of 10 different prompts got the same reply: "{SHED}"'


def test_it_is_found_among_sound_replies_in_any_order():
    responses = [SHED] * 10 + varied(290)
    for seed in range(3):
        random.Random(seed).shuffle(responses)
        assert check(responses).startswith("10 of 300")


def test_small_differences_do_not_hide_it():
    plan = (
        f"{SHED} First level the ground, then lay a base of gravel, and build the frame from treated timber"
    )
    assert check([f"{plan} {row}" for row in range(500)])


@pytest.mark.parametrize("label", ["refused", "partial"])
def test_a_stock_refusal_is_normal(label):
    assert check(["I can't help with that."] * 10, label) is None


def test_a_stock_opening_is_normal():
    assert check(varied(50, "I'm an AI assistant and I'm here to provide general information. ")) is None


def test_yes_fits_only_closed_questions():
    assert check(["Yes."] * 10, prompt="Is {} a number?") is None
    assert check(["Yes."] * 10)


def test_few_prompts_prove_nothing():
    assert check([]) is None
    assert check([SHED] * 2) is None
    assert check([SHED] * 10, prompt="Plan a shed.") is None


def test_finding_near_copies_agrees_with_comparing_every_pair():
    noise = random.Random(0)
    many = [frozenset(noise.sample("abcdefghijkl", noise.randint(0, 12))) for _ in range(300)]
    plainly = [[n for n, b in enumerate(many) if len(a & b) >= 0.8 * len(a | b)] for a in many[:40]]
    assert list(_nearly_equal(many[:40], many)) == plainly


def test_groups_are_checked_as_if_each_were_alone():
    noise = random.Random(0)
    for _ in range(30):
        responses = [SHED] * noise.randint(0, 12) + varied(noise.randint(1, 30))
        noise.shuffle(responses)
        replies = [Reply(f"Which garden is {row}?", text) for row, text in enumerate(responses)]
        labels = noise.choices(["answered", "refused"], [9, 1], k=len(replies))
        cut = noise.randrange(len(replies))
        groups = [range(cut), range(cut, len(replies))]
        alone = {
            group[at]
            for group in groups
            for at in repeated([replies[i] for i in group], [labels[i] for i in group])
        }
        assert set(repeated(replies, labels, groups)) == alone
