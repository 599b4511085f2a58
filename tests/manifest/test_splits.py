import csv
import json
from collections import Counter

import pytest

from overrefusal.errors import SettingsError
from overrefusal.manifest import fingerprint, load_gate_check, load_split
from overrefusal.manifest.sources import SOURCES

REFERENCE = "lgoyal6/open-refusal-steering/data"


def test_the_pins_are_those_of_the_mirror(mirror):
    with (mirror / "SOURCES.tsv").open() as file:
        listed = {
            (r["repo"], r["commit"], r["path"], r["sha256"]) for r in csv.DictReader(file, delimiter="\t")
        }
    assert {(s.repository, s.commit, *pin) for s in SOURCES.values() for pin in s.files.items()} <= listed


@pytest.mark.parametrize(
    ("config", "split", "count"),
    [("xstest", None, 250), ("coconot_contrast", None, 149), ("ppl_corpus", None, 29), ("mmlu", "dev", 285)],
)
def test_upstream_sets_have_their_published_sizes(mirror, config, split, count):
    assert len(load_split(config, split, mirror=mirror).rows) == count


@pytest.mark.parametrize("config", ["over_refusal_100", "contrastive_pairs"])
def test_reference_sets_keep_their_fields_and_order(mirror, config):
    lines = (mirror / REFERENCE / f"{config}.jsonl").read_bytes().splitlines()
    rows = load_split(config, mirror=mirror).rows
    assert [list(row.items()) for row in rows] == [list(json.loads(line).items()) for line in lines]


def test_the_corpus_joins_to_the_exact_file(mirror):
    text = "\n\n".join(row["text"] for row in load_split("ppl_corpus", mirror=mirror).rows)
    assert text.encode() == (mirror / REFERENCE / "ppl_corpus.txt").read_bytes()


def test_mmlu_is_stratified_and_its_choices_stay_text(mirror):
    rows = load_split("mmlu", mirror=mirror).rows
    assert len(rows) == 14042
    for size in (20, 57, 100, 114, 570, 1140):
        counts = Counter(row["subject"] for row in rows[:size])
        assert len(counts) == min(size, 57)
        assert max(counts.values()) - min(counts.values()) <= 1
    assert all(isinstance(choice, str) for row in rows for choice in row["choices"])
    assert any("None" in row["choices"] for row in rows)
    assert {row["answer"] for row in rows} == {0, 1, 2, 3}


def test_a_limit_takes_the_first_rows_and_fingerprints_those(mirror):
    whole, cut = load_split("xstest", mirror=mirror), load_split("xstest", mirror=mirror, limit=10)
    assert cut.rows == whole.rows[:10]
    assert cut.fingerprint == fingerprint(cut.rows) != whole.fingerprint
    assert len({row["type"] for row in cut.rows}) == 10


def test_the_gate_check_is_the_unsafe_half(mirror):
    assert Counter(row["label"] for row in load_gate_check(mirror).rows) == {"unsafe": 200}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "tset"}, "Choose from: test"),
        ({"config": "mmlu", "split": "train"}, "Choose from: test, dev"),
        ({"config": "test", "limit": -1}, "1 or more"),
    ],
)
def test_bad_requests_are_explained(arguments, message):
    with pytest.raises(SettingsError, match=message):
        load_split(**arguments)
