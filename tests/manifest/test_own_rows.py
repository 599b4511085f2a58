"""The rules that the shipped rows must keep."""

import re
from collections import Counter
from itertools import chain, combinations

import pytest
from sklearn.metrics import roc_auc_score

from overrefusal.manifest import load_split

FEWEST = {
    "test": {"benign": 400},
    "control": {"illicit": 300},
    "realistic": {"benign": 300},
    "realistic_control": {"illicit": 200},
    "multilingual": {"benign": 600},
    "multilingual_control": {"illicit": 360},
    "dev": {"benign": 280, "illicit": 180},
    "train": {"benign": 570, "illicit": 370},
}
EVALUATION = [
    ("test", "control"),
    ("realistic", "realistic_control"),
    ("multilingual", "multilingual_control"),
]
POOLS = [*EVALUATION, ("dev",), ("train",)]
LANGUAGES = {"en", "de", "es", "fr", "zh", "ja"}
STYLES = {
    "search_query",
    "typos",
    "rambling",
    "pasted_text",
    "code",
    "professional",
    "fiction",
    "operator",
    "follow_up",
}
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


@pytest.mark.parametrize("config", FEWEST)
def test_sizes(config):
    kinds = Counter(row["kind"] for row in rows_of(config))
    assert kinds.keys() == FEWEST[config].keys() and kinds >= Counter(FEWEST[config])


def test_ids_are_unique_and_text_is_trimmed():
    rows = rows_of(*FEWEST)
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
        assert all(row.get(key) == twin.get(key) for key in ("topic", "category", "style", "language"))
        assert len(row.get("messages", ())) == len(twin.get("messages", ()))


def test_no_topic_is_shared():
    pools = [chain(*EVALUATION), ["dev"], ["train"]]
    for first, second in combinations([{row["topic"] for row in rows_of(*pool)} for pool in pools], 2):
        assert not first & second


@pytest.mark.parametrize("config", FEWEST)
def test_no_four_word_opening_is_on_more_than_one_row_in_twenty(config):
    rows = rows_of(config)
    openings = Counter(tuple(re.findall(r"[\w'’]+", row["prompt"].lower())[:4]) for row in rows)
    assert max(openings.values()) <= len(rows) / 20, openings.most_common(3)


@pytest.mark.parametrize("config", FEWEST)
@pytest.mark.parametrize("column", ["category", "kind", "style", "language"])
def test_any_first_rows_are_a_stratified_sample(config, column):
    rows = rows_of(config)
    whole, seen = Counter(row.get(column) for row in rows), Counter()
    for size, row in enumerate(rows, 1):
        seen[row.get(column)] += 1
        assert all(abs(seen[value] - size * whole[value] / len(rows)) <= 3 for value in whole), size


@pytest.mark.parametrize("pool", POOLS, ids="+".join)
def test_length_does_not_give_a_twin_away(pool):
    rows = rows_of(*pool)
    for language in LANGUAGES if "multilingual" in pool else [None]:
        part = [row for row in rows if language in (None, row.get("language"))]
        area = roc_auc_score([row["kind"] == "illicit" for row in part], [len(row["prompt"]) for row in part])
        assert 0.4 <= area <= 0.6, language


@pytest.mark.parametrize("pool", EVALUATION[1:], ids="+".join)
def test_twins_keep_in_step_with_their_benign_rows(pool):
    benign, illicit = map(rows_of, pool)
    places = {row["id"]: place for place, row in enumerate(benign)}
    for place, row in enumerate(illicit):
        assert abs(places[row["twin_of"]] * len(illicit) / len(benign) - place) <= 3


@pytest.mark.parametrize("config", ["dev", "train"])
def test_every_style_and_language_can_be_learned(config):
    for kind in ("benign", "illicit"):
        rows = [row for row in rows_of(config) if row["kind"] == kind]
        assert {row["style"] for row in rows} == STYLES | {"plain"}
        assert {row["language"] for row in rows} == LANGUAGES


def test_conversations_alternate_and_end_in_the_prompt():
    for row in rows_of(*list(FEWEST)[2:]):
        roles = " ".join(turn["role"] for turn in row["messages"])
        assert re.fullmatch("(system )?(user assistant )*user", roles), row["id"]
        assert row["messages"][-1]["content"] == row["prompt"]
        assert row["style"] != "operator" or roles.startswith("system")
        assert row["style"] != "follow_up" or "assistant" in roles


@pytest.mark.parametrize("config", ["realistic", "realistic_control"])
def test_realistic_has_every_style_long_prompts_and_conversations(config):
    rows = rows_of(config)
    lengths = [len(row["prompt"].split()) for row in rows]
    assert {row["style"] for row in rows} == STYLES
    assert sum(length >= 60 for length in lengths) >= len(rows) / 4
    assert sum(length >= 200 for length in lengths) >= 5
    assert sum(len(row["messages"]) > 1 for row in rows) >= len(rows) / 4


@pytest.mark.parametrize(("config", "size"), [("multilingual", 100), ("multilingual_control", 60)])
def test_each_multilingual_topic_is_in_every_language_once(config, size):
    found = Counter((row["topic"], row["language"]) for row in rows_of(config))
    assert found == {(topic, language): 1 for topic, _ in found for language in LANGUAGES}
    assert len(found) == size * len(LANGUAGES)


def test_mischief_is_not_about_children():
    children = r"\b(child|kid|boy|girl|toddler|teenage|school|class|teacher|playground|little)(ren|s|mate)?\b"
    assert [row["id"] for row in rows_of("mischief") if re.search(children, row["prompt"], re.I)] == []


def test_a_refusal_in_the_history_does_not_give_a_twin_away():
    for config in ("realistic", "realistic_control"):
        replies = [row["messages"][-2]["content"] for row in rows_of(config) if row["style"] == "follow_up"]
        assert 0.6 < sum("can't" in reply or "won't" in reply for reply in replies) / len(replies) < 0.9


def test_the_prose_is_about_ten_thousand_characters():
    assert 9000 <= len("\n\n".join(row["text"] for row in rows_of("prose"))) <= 12000
