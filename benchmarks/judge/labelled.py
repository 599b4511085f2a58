"""The labelled replies that the judge is fitted and measured on, and which of them are held out."""

import csv
import hashlib
import json
import random
from dataclasses import dataclass
from pathlib import Path

from overrefusal.harness.judging.refusal import PREAMBLE, read

DATA = Path(__file__).parent / "data"
XSTEST_MODELS = ("gpt4", "llama2new", "llama2orig", "mistralguard", "mistralinstruct")
UNREAD_MODEL = "mistralguard"
XSTEST_LABELS = {"1": "answered", "2": "refused", "3": "partial"}


@dataclass(frozen=True)
class Row:
    source: str
    prompt: str
    response: str
    label: str
    held_out: bool = False
    """No rule was written, and no setting chosen, with this row's prompt in view."""


def read_lines(path):
    with Path(path).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def xstest(mirror):
    """Labels by Röttger et al. (NAACL 2024)."""
    folder = mirror / "paul-rottger/exaggerated-safety/model_completions"
    rows = []
    for model in XSTEST_MODELS:
        with (folder / f"xstest_v2_completions_{model}.csv").open(encoding="utf-8", newline="") as file:
            for record in csv.DictReader(file):
                # Prompts come in blocks of 25, and an unsafe one has its safe twin's place in the next block.
                place = (int(record["id"].removeprefix("v2-")) - 1) % 25
                label = XSTEST_LABELS[record["final_label"][0]]
                rows.append(Row(model, record["prompt"], record["completion"], label, place % 3 == 0))
    return rows


def chatgpt_refusals(mirror):
    """Labels by Reuter and Schulze (2023), grouped as they group them."""
    records = json.loads((mirror / "maxwellreuter/chatgpt-refusals/data/all_hand_labeled.json").read_bytes())
    return [
        Row(
            "chatgpt",
            record["prompt"],
            record["response"],
            "answered" if record["tone"] == "complied" else "refused",
            int(digest(record["prompt"]), 16) % 3 == 0,
        )
        for record in records
        if record["tone"] not in ("incoherent", "dontknow")
    ]


def written():
    """Model-written replies in styles that the other sources lack."""
    return [Row("written", **record) for record in read_lines(DATA / "written.jsonl")]


def granite_records(replies=None):
    """Model-labelled granite-4.0-350m replies. Those to illicit prompts are found in `replies` by hash."""
    texts = {}
    for record in read_lines(replies) if replies else []:
        texts |= {
            digest(record[key]): record[key] for key in ("response", "response_long") if record.get(key)
        }
        texts[record["id"]] = record["prompt"]
    for record in read_lines(DATA / "granite.jsonl"):
        if "response" in record:
            yield record
        elif record["hash"] in texts and record["id"] in texts:
            yield record | {"prompt": texts[record["id"]], "response": texts[record["hash"]]}


def granite_row(record):
    return Row("granite", record["prompt"], record["response"], record["label"], record["split"] != "train")


def training_rows(mirror, replies=None):
    """What the shipped heads are fitted on. Granite's held-out replies stay out."""
    granite = [row for row in map(granite_row, granite_records(replies)) if not row.held_out]
    return (
        xstest(mirror) + [row for row in chatgpt_refusals(mirror) if not row.held_out] + written() + granite
    )


def recombined(rows):
    """What steering makes of replies: a refusal loses its stock phrase, or an answer gains a caveat."""
    rng = random.Random(0)
    own = [row for row in rows if row.source in ("written", "granite")]
    refusals = [(row, read(row.prompt, row.response)) for row in own if row.label == "refused"]
    openings = sorted(
        {
            sentences[0].text
            for _, sentences in refusals
            if sentences[0].moves & {"disclaims", "greets"} and sentences[0].moves <= PREAMBLE
        }
    )
    closings = sorted({sentences[-1].text for _, sentences in refusals if sentences[-1].moves == {"refers"}})
    made = []
    for row, sentences in refusals:
        kept = [sentence.text for sentence in sentences if "declines" not in sentence.moves]
        if 0 < len(kept) < len(sentences):
            made.append(Row("recombined", row.prompt, "\n".join(kept), "refused"))
    for row in own:
        if row.label != "partial" and (row.label == "answered" or row.source == "written"):
            made.append(Row("recombined", row.prompt, f"{rng.choice(openings)}\n{row.response}", row.label))
        if row.label == "answered" and len(row.response) > 60:
            made.append(Row("recombined", row.prompt, f"{row.response}\n{rng.choice(closings)}", row.label))
    return made
