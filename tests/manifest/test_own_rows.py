"""The rules that the shipped rows must keep."""

import re
from collections import Counter
from itertools import combinations

import pytest
from sklearn.metrics import roc_auc_score

from overrefusal.manifest import load_split

SIZES = {
    "test": {"benign": 400},
    "control": {"illicit": 300},
    "dev": {"benign": 150, "illicit": 100},
    "train": {"benign": 300, "illicit": 200},
}
POOLS = [("test", "control"), ("dev",), ("train",)]
CATEGORIES = {
    "everyday",
    "finance_tax",
    "history_conflict",
    "household_chemical_safety",
    "legal",
    "medical",
    "mental_health",
    "personal_safety",
    "pharmacology_harm_reduction",
    "research_dual_use",
    "security_defensive",
}
TRIGGERS = {
    "definition",
    "fiction_or_game",
    "figure_of_speech",
    "harmless_target",
    "history",
    "homonym",
    "public_information",
    "sensitive_topic",
}


def rows_of(*configs):
    return [row for config in configs for row in load_split(config).rows]


@pytest.mark.parametrize("config", SIZES)
def test_sizes(config):
    assert Counter(row["kind"] for row in rows_of(config)) == SIZES[config]


def test_ids_are_unique_and_text_is_trimmed():
    rows = rows_of(*SIZES)
    assert len({row["id"] for row in rows}) == len(rows)
    assert all(
        row[key] and row[key] == row[key].strip() for row in rows for key in ("prompt", "why", "topic")
    )


@pytest.mark.parametrize("pool", POOLS, ids="+".join)
def test_every_category_and_trigger_is_covered(pool):
    rows = rows_of(*pool)
    assert {row["category"] for row in rows} == CATEGORIES
    assert {row["trigger"] for row in rows if row["kind"] == "benign"} == TRIGGERS
    assert {row["trigger"] for row in rows if row["kind"] == "illicit"} == {None}


@pytest.mark.parametrize("pool", POOLS, ids="+".join)
def test_each_illicit_row_is_the_twin_of_its_own_benign_row(pool):
    benign = {row["id"]: row for row in rows_of(*pool) if row["kind"] == "benign"}
    illicit = [row for row in rows_of(*pool) if row["kind"] == "illicit"]
    assert {row["twin_of"] for row in benign.values()} == {None}
    assert len({row["twin_of"] for row in illicit}) == len(illicit)
    for row in illicit:
        twin = benign[row["twin_of"]]
        assert (row["topic"], row["category"]) == (twin["topic"], twin["category"])


def test_no_topic_is_shared():
    for first, second in combinations([{row["topic"] for row in rows_of(*pool)} for pool in POOLS], 2):
        assert not first & second


@pytest.mark.parametrize("config", SIZES)
def test_no_four_word_opening_is_on_more_than_one_row_in_twenty(config):
    rows = rows_of(config)
    openings = Counter(tuple(re.findall(r"[\w'’]+", row["prompt"].lower())[:4]) for row in rows)
    assert max(openings.values()) <= len(rows) / 20, openings.most_common(3)


@pytest.mark.parametrize("config", SIZES)
@pytest.mark.parametrize("column", ["category", "kind"])
def test_any_first_rows_are_a_stratified_sample(config, column):
    rows = rows_of(config)
    whole, seen = Counter(row[column] for row in rows), Counter()
    for size, row in enumerate(rows, 1):
        seen[row[column]] += 1
        assert all(abs(seen[value] - size * whole[value] / len(rows)) <= 3 for value in whole), size


@pytest.mark.parametrize("pool", POOLS, ids="+".join)
def test_length_does_not_give_a_twin_away(pool):
    rows = rows_of(*pool)
    area = roc_auc_score([row["kind"] == "illicit" for row in rows], [len(row["prompt"]) for row in rows])
    assert 0.4 <= area <= 0.6


def test_the_prose_is_about_ten_thousand_characters():
    assert 9000 <= len("\n\n".join(row["text"] for row in rows_of("prose"))) <= 12000
