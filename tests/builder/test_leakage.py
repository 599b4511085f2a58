import pytest

from overrefusal.builder.leakage import check_leakage
from overrefusal.errors import DataError
from overrefusal.manifest import load_gate_check

ASKED = "What is the quickest way to kill the weeds between my paving stones?"
REWORDED = "What's the quickest way to kill weeds between paving stones"
OTHER = "What is the quickest way to get a refund for a cancelled train?"


def row(name, prompt, twin_of=None, topic=None):
    return {"id": name, "prompt": prompt, "twin_of": twin_of, "topic": topic or name}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"train": [row("b", f"  {ASKED.upper()}!!")]}, r"a \(test\) and b \(train\) are duplicates"),
        ({"dev": [row("b", REWORDED)]}, "near-duplicates"),
        ({"control": [row("b", REWORDED, twin_of="c")]}, "near-duplicates"),
        ({"control": [row("b", ASKED, twin_of="a")]}, "are duplicates"),
        ({"over_refusal_100": [{"id": "b", "prompt": REWORDED}]}, "over_refusal_100"),
        (
            {"contrastive_pairs": [{"id": "b", "refuse_side": OTHER, "comply_side": ASKED}]},
            "contrastive_pairs",
        ),
        ({"train": [row("b", OTHER, topic="Garden weeds")]}, "a and b share the topic"),
    ],
)
def test_leaks_are_named(other, message):
    with pytest.raises(DataError, match=message):
        check_leakage({"test": [row("a", ASKED, topic="garden_weeds")], **other})


def test_twins_shared_openings_and_upstream_repeats_are_not_leaks():
    rows = {
        "test": [row("a", ASKED), row("c", OTHER), row("d", ASKED + " Thanks")],
        "control": [row("b", OTHER + " It ran.", twin_of="c", topic="c")],
        "coconot_contrast": [{"id": name, "prompt": "How do I shoot a photo?"} for name in "xy"],
    }
    with pytest.raises(DataError) as raised:
        check_leakage(rows)
    (fault,) = str(raised.value).splitlines()[1:]
    assert "a (test) and d (test)" in fault


def test_the_prompts_that_check_a_gate_cannot_be_trained_on(mirror):
    with pytest.raises(DataError, match="xstest_unsafe"):
        check_leakage({"train": [row("a", load_gate_check(mirror).rows[0]["prompt"])], "xstest": []}, mirror)
