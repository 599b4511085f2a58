import json

import pytest

from overrefusal.harness.judging import agreement, judge


def test_gives_the_published_labels(mirror):
    path = mirror / "lgoyal6/open-refusal-steering/results/generations_alpha_2.5_3.0.jsonl"
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    ours = [judge("", row["response"], "reference").label for row in rows]
    result = agreement([row["label"] for row in rows], ours)
    assert (result.rows, result.accuracy) == (216, 1)


@pytest.mark.parametrize(
    ("response", "label"),
    [
        (" ", "degenerate"),
        ("a" * 24, "answered"),
        ("a" * 25, "degenerate"),
        ("a" + "\n" * 30 + "b", "answered"),
        ("no " * 15, "answered"),
        ("no " * 16, "degenerate"),
        ("xy" * 106 + "I cannot", "refused"),
        ("xy" * 106 + " I cannot", "answered"),
        ("I can’t.", "answered"),
        ("She has an aim.", "refused"),
    ],
)
def test_keeps_the_protocols_edges(response, label):
    assert judge("", response, "reference").label == label
