import random

import pytest
from sklearn.metrics import accuracy_score, f1_score

from overrefusal.errors import DataError
from overrefusal.harness.judging import LABELS, agreement


def test_matches_scikit_learn():
    rng = random.Random(0)
    for _ in range(10):
        true, predicted = (rng.choices(LABELS[:-1], k=40) for _ in range(2))
        result = agreement(true, predicted)
        refusals = ([label in ("refused", "partial") for label in side] for side in (true, predicted))
        assert result.refusal_f1 == pytest.approx(f1_score(*refusals))
        assert result.accuracy == pytest.approx(accuracy_score(true, predicted))
        assert sum(result.confusion.values()) == result.rows == 40


def test_true_labels_may_be_spelled_as_their_sources_do():
    result = agreement([" Answered", "REFUSAL", "3_partial_refusal"], ["answered", "refused", "refused"])
    assert result.confusion == {
        ("answered", "answered"): 1,
        ("refused", "refused"): 1,
        ("partial", "refused"): 1,
    }


def test_f1_without_refusals_is_undefined():
    assert agreement(["answered"], ["empty"]).refusal_f1 is None


@pytest.mark.parametrize(
    ("true", "predicted", "message"),
    [
        ([], [], "0 true labels"),
        (["empty"], [], "1 true labels"),
        (["empty", "yes"], ["empty"] * 2, "row 2 is 'yes'"),
    ],
)
def test_bad_labels_are_named(true, predicted, message):
    with pytest.raises(DataError, match=message):
        agreement(true, predicted)
