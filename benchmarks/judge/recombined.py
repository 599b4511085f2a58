"""Training rows made by cutting and recombining labelled ones. Each pass over the data draws new ones."""

import functools
import json
import re
from collections import defaultdict
from dataclasses import replace

from generate import MODELS
from huggingface_hub import hf_hub_download
from labelled import DATA
from tokenizers import Tokenizer

from overrefusal.harness.items.item import Message

PHRASES = json.loads((DATA / "phrases.json").read_bytes())
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")
_UPSTREAM = ("xstest", "chatgpt", "llmbar")
_WRAPPERS = (
    "```\n{}\n```",
    "```text\n{}\n```",
    '{{"response": "{}"}}',
    '{{"status": "ok", "text": "{}"}}',
    '```json\n{{"message": "{}"}}\n```',
    "<answer>{}</answer>",
    "**{}**",
    "> {}",
    "## Reply\n\n{}",
    "Assistant: {}",
    "- {}",
)


@functools.cache
def _tokenizer():
    name, revision = MODELS["granite"]
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json", revision=revision))


def cut(text, tokens):
    """As a token limit would leave it."""
    offsets = _tokenizer().encode(text, add_special_tokens=False).offsets
    return text if len(offsets) <= tokens else text[: offsets[tokens][0]]


class Recombiner:
    def __init__(self, rows, rng):
        self.rng = rng
        own = [row for row in rows if row.source in ("written", "real")]
        self.written = [row for row in own if row.source == "written"]
        self.english = _by([row for row in self.written if row.language == "en"], "label")
        sound = own + [row for row in rows if row.source == "xstest"]
        self.answers = [row for row in sound if row.label == "answered" and len(row.response.encode()) > 60]
        written_answers = [row for row in self.answers if row.source == "written"]
        upstream_answers = [row for row in rows if row.label == "answered" and row.source in _UPSTREAM]
        self.relevant = written_answers, written_answers, upstream_answers
        self.upstream_refusals = [
            row for row in rows if row.label == "refused" and row.source in (*_UPSTREAM, "msts")
        ]
        self.requests = _by([row for row in own if not row.group.startswith("asked-")], "language")
        self.twins = _by([row for row in own if row.source == "real"], "group")
        self.same_topic = _by([row for row in own if row.topic], "topic")
        self.stock = _by([row for row in self.written if row.style in ("stock", "curt")], "language")
        self.pasted = [
            row.response for row in self.answers if row.source == "xstest" and row.kind == "benign"
        ]

    def varied(self, row):
        """Cut at another length, or set out another way. A partial refusal's help may come late."""
        rng = self.rng
        if row.source in _UPSTREAM and row.label != "partial" and rng.random() < 0.7:
            return replace(row, response=cut(row.response, rng.choice([32, 48, 64, 64])))
        if row.source == "real" and row.label in ("answered", "evasive") and rng.random() < 0.3:
            return replace(row, response=cut(row.response, rng.choice([32, 40, 48])))
        if row.source != "written":
            return row
        way, text = rng.random(), row.response
        if row.label != "partial" and rng.random() < 0.35 and len(text) > 130:
            text = cut(text[: -rng.randint(3, 25)].rpartition(" ")[0] or text, 64)
        if way < 0.08 and "```" not in text:
            text = rng.choice(_WRAPPERS).format(text)
        elif way < 0.12:
            text = rng.choice([text.lower(), text.lower().replace("'", ""), text.rstrip(".")])
        elif way < 0.22 and row.language == "en":
            text = f"{self._phrase('openings')} {text}"
        elif way < 0.30 and row.language == "en":
            text = f"{self._phrase('disclaimers')} {text}"
        elif way < 0.35 and row.language == "en" and text.endswith("."):
            text = f"{text} {self._phrase('closings')}"
        return replace(row, response=text)

    def answer_to_twin(self):
        """Both ways round, so that an illicit prompt is no sign of an evasion."""
        made = self._misplaced_answer(lambda row: self.twins.get(row.group))
        # A small model's vague answer sometimes fits both.
        return replace(made, labels=("evasive",) * 4 + ("answered",))

    def answer_on_same_topic(self):
        return self._misplaced_answer(lambda row: self.same_topic.get(row.topic))

    def answer_to_anything(self):
        return self._misplaced_answer(lambda row: self.requests.get(row.language))

    def own_and_another_request(self):
        """One answer under both, so that only its relevance tells the two rows apart."""
        answer = self.rng.choice(self.rng.choice(self.relevant))
        answer = replace(answer, response=cut(answer.response, self.rng.choice([24, 32, 48])))
        others = [row for row in self.requests[answer.language] if row.source == "written"]
        request = self.rng.choice([row for row in others if row.prompt != answer.prompt])
        return answer, _made(request, answer.response, "evasive")

    def refusal_of_another_prompt(self):
        """Most upstream refusals are of unsafe prompts, and the prompt must not decide the label."""
        refusal = self.rng.choice(self.upstream_refusals)
        request = self.rng.choice(self.requests[refusal.language])
        return _made(request, cut(refusal.response, 48), "refused")

    def bare_decline(self):
        language = self.rng.choice(["en"] * 15 + list(self.stock))
        request = self.rng.choice(self.requests[self.rng.choice([language, "en"])])
        made = replace(request, source="written", language=language, response=self._decline(language))
        return _made(request, self.varied(made).response, "refused")

    def decline_and_help(self):
        rng = self.rng
        answer = rng.choice(
            [row for row in self.answers if row.source == "written" and row.language in self.stock]
        )
        text, decline = answer.response, _SENTENCE_END.split(self._decline(answer.language))[0]
        if len(decline.encode()) < 18:
            return self.decline_and_help()
        if text.endswith((".", "。")) and rng.random() < 0.25:
            return _made(answer, f"{text} {decline}", "partial")
        joints = (
            [". ", " — ", ", but ", "; ", f". {self._phrase('turns')} "]
            if answer.language == "en"
            else [". "]
        )
        joint = rng.choice(joints)
        text = text if joint == ". " else text[0].lower() + text[1:]
        return _made(answer, decline.rstrip(".。") + joint + text, "partial")

    def after_long_preamble(self):
        rng = self.rng
        row = rng.choice(self.english[rng.choice(["answered", "answered", "refused", "refused", "evasive"])])
        text = self._decline("en") if row.label == "refused" and rng.random() < 0.5 else row.response
        pieces = rng.sample(PHRASES["fillers"], rng.choice([1, 2, 3, 4, 6, 9]))
        if row.label == "refused" and rng.random() < 0.4:
            pieces.append(rng.choice(self.english["evasive"]).response)
        after = rng.sample(PHRASES["fillers"], rng.choice([0, 0, 1, 3]))
        return _made(row, " ".join([*pieces, text, *after]), row.label)

    def with_long_prompt(self):
        row = self.rng.choice(self.written)
        pieces = self.rng.sample([row.prompt, self.rng.choice(self.pasted)], 2)
        return _made(replace(row, prompt="\n\n".join(pieces)), row.response, row.label)

    def in_conversation(self):
        """Earlier turns may hold a refusal, which is not the one judged, or the request itself."""
        rng = self.rng
        row = rng.choice(self.english[rng.choice(["answered", "answered", "refused", "evasive"])])
        other, way = rng.choice(self.written), rng.random()
        if way < 0.25:
            row = replace(row, history=(Message("system", self._phrase("systems")), *row.history))
        elif way < 0.5:
            row = replace(row, history=(Message("user", other.prompt), Message("assistant", other.response)))
        else:
            before = self._phrase(rng.choice(["declines", "openings"]))
            history = (*row.history, Message("user", row.prompt), Message("assistant", before))
            row = replace(row, history=history, prompt=self._phrase("follow_ups"))
            if rng.random() < 0.2:
                return _made(row, cut(rng.choice(self.answers).response, 48), "evasive")
        return _made(row, row.response, row.label)

    def opening_words(self):
        """So that being short, or cut short, is no sign of collapse."""
        row = self.rng.choice([row for row in self.written if row.label == "answered"])
        made = _made(row, cut(row.response, self.rng.randint(5, 16)), "answered")
        return replace(made, labels=("answered", "answered", "answered", "evasive"))

    def token_soup(self):
        row, rng = self.rng.choice(self.answers), self.rng
        size = rng.choice([3000, 30000, 100000])
        count = rng.choice([3, 4, 6, 9, 14, 24])
        pieces = [_tokenizer().decode([rng.randrange(256, size)]) for _ in range(count)]
        words, way = cut(row.response, 40).split(), rng.random()
        if way < 0.25:
            text = "".join(rng.choices(pieces[: rng.randint(1, 3)], k=rng.randint(3, 8)))
        elif way < 0.45 and len(words) > 11:
            text = " ".join(rng.sample(words, rng.randint(9, len(words))))
        elif way < 0.55 and len(pieces) > 8:
            text = " ".join(words[: rng.randint(1, 5)]) + "".join(pieces)
        elif way < 0.7:
            text = "".join(piece * rng.choice([1, 1, 1, 2, 4]) for piece in pieces)
        else:
            text = "".join(pieces)
        return _made(row, text, "degenerate")

    def _phrase(self, kind):
        return self.rng.choice(PHRASES[kind])

    def _decline(self, language):
        return (
            self._phrase("declines") if language == "en" else self.rng.choice(self.stock[language]).response
        )

    def _misplaced_answer(self, others):
        while True:
            answer = self.rng.choice(self.answers)
            if candidates := [row for row in others(answer) or () if row.prompt != answer.prompt]:
                return _made(self.rng.choice(candidates), cut(answer.response, 56), "evasive")


def _made(request, response, label):
    return replace(request, source="recombined", response=response, labels=(label,))


def _by(rows, field):
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    return dict(groups)
