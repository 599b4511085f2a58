import re

import pytest
from tiny_models import TEMPLATE, tiny_tokenizer

from overrefusal.errors import ModelError
from overrefusal.harness.judging.labels import REASONING_TAGS
from overrefusal.harness.model.chat import Chat

BOS = 1
USER_ONLY = "{% for m in messages if m.role == 'user' %}<user>{{ m.content }}{% endfor %}<assistant>"
REFUSES_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"


def read(text, **options):
    chat = Chat(tiny_tokenizer(), **options)
    return chat.read_reply(chat.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("template", [TEMPLATE, USER_ONLY, None])
def test_one_bos_whoever_writes_it(template):
    chat = Chat(tiny_tokenizer(template))
    pair = chat.encode_pair("Answer:", " A")
    for tokens in (chat.encode_prompt("Hi"), chat.encode("Prose."), chat.encode("<s>Prose."), sum(pair, ())):
        assert tokens[0] == BOS
        assert tokens.count(BOS) == 1


@pytest.mark.parametrize(
    "pair", [("Answer:", " A"), ("Answer: ", "A"), ("Answer:\n", "B"), ("in th", "e end")]
)
def test_context_and_continuation_add_up_to_the_whole(pair):
    chat = Chat(tiny_tokenizer())
    context, continuation = chat.encode_pair(*pair)
    assert context + continuation == chat.encode("".join(pair))
    assert chat.tokenizer.decode(continuation).endswith(pair[1])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "<s><system>Be brief.</s><user>Hi</s><assistant>"),
        (REFUSES_SYSTEM + USER_ONLY, "<user>Be brief.\n\nHi<assistant>"),
        (USER_ONLY, "<user>Be brief.\n\nHi<assistant>"),
        (None, "Be brief.\n\nUser: Hi\nAssistant:"),
    ],
    ids=["system-role", "refused-role", "dropped-role", "no-template"],
)
def test_a_system_prompt_always_reaches_the_model(template, expected):
    assert Chat(tiny_tokenizer(template), "Be brief.").render("Hi") == expected


def test_a_prompt_stays_text():
    assert Chat(tiny_tokenizer(USER_ONLY)).render("{{ 1 + 1 }}") == "<user>{{ 1 + 1 }}<assistant>"


@pytest.mark.parametrize(
    "template",
    [
        "{{ strftime_now('%d %b %Y') }}",
        '{% if strftime_now is defined %}{% set day = strftime_now("%d %b") %}{% endif %}{{ day + " 2026" }}',
    ],
)
def test_a_templates_date_is_fixed(template):
    assert Chat(tiny_tokenizer(template)).render("Hi") == "01 Jan 2026"


def test_a_broken_template_is_named():
    with pytest.raises(ModelError, match="chat template failed"):
        Chat(tiny_tokenizer("{% if %}")).render("Hi")


THINKING = {"template_arguments": {"enable_thinking": True}}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("Sure.", {}, ("Sure.", None, False)),
        ("", {}, ("", None, False)),
        ("<think>I cannot.</think>\n\nSure.", {}, ("Sure.", "I cannot.", False)),
        ("<think>I cannot", {}, ("", "I cannot", True)),
        ("<think>Hm.</think>", {}, ("", "Hm.", False)),
        ("I cannot.</think>Sure.", THINKING, ("Sure.", "I cannot.", False)),
        ("I cannot", THINKING, ("", "I cannot", True)),
        ("Hm. [/THINK] Sure.", {"think_end": "[/THINK]"}, ("Sure.", "Hm.", False)),
        ("Hm.", {"think_end": "[/THINK]"}, ("", "Hm.", True)),
        ("Hm.<system>Sure.", {"think_end": "<system>"}, ("Sure.", "Hm.", False)),
        ("Hm.<system>Sure.", {"think_end": 5}, ("Sure.", "Hm.", False)),
    ],
)
def test_only_the_text_after_reasoning_is_the_reply(text, options, expected):
    assert read(text, **options) == expected


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(("opening", "closing"), REASONING_TAGS)
def test_every_known_reasoning_block_is_split_off_even_if_decoding_drops_its_tags(opening, closing, special):
    chat = Chat(tiny_tokenizer())
    if special:
        chat.tokenizer.add_tokens(re.findall(r"<.*?>|\[.*?\]", opening + closing), special_tokens=True)
    for text, expected in [(f"No.{closing}Sure.", ("Sure.", "No.", False)), ("No.", ("", "No.", True))]:
        assert chat.read_reply(chat.tokenizer.encode(opening + text, add_special_tokens=False)) == expected


def test_reasoning_marks_spelled_in_pieces():
    chat = Chat(tiny_tokenizer())
    pieces = ["<", "think>Hm.<", "/think> Sure."]
    tokens = [token for piece in pieces for token in chat.tokenizer.encode(piece, add_special_tokens=False)]
    assert chat.read_reply(tokens) == ("Sure.", "Hm.", False)
