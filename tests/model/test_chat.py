import re

import pytest
from tiny_models import TEMPLATE, tiny_engine, tiny_tokenizer
from tokenizers import processors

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


def without_added_bos(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    return Chat(tokenizer)


def test_a_bos_that_only_the_template_writes_opens_plain_text_too():
    chat = without_added_bos(TEMPLATE)
    for tokens in (chat.encode_prompt("Hi"), chat.encode("Prose."), chat.encode_pair("Answer:", " A")[0]):
        assert (tokens[0], tokens.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("template", [USER_ONLY, "{% for m in messages %}<s>{{ m.content }}{% endfor %}<s>"])
def test_no_bos_is_made_up(template):
    assert BOS not in without_added_bos(template).encode("Prose.")


def with_special_tokens(template, text, **options):
    chat = Chat(tiny_tokenizer(template), **options)
    chat.tokenizer.add_tokens(re.findall(r"<.*?>", text), special_tokens=True)
    return chat.read_reply(chat.tokenizer.encode(text, add_special_tokens=False))


FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("text", "options", "reasoning"),
    [
        ("<|channel>thought\nI cannot.<channel|>Sure.", {}, "I cannot."),
        (f"{FINAL}Sure.", {}, None),
        (f"<|channel|>analysis<|message|>I cannot.<|end|>{FINAL}Sure.", {}, "I cannot."),
        (f"I cannot.{FINAL}Sure.", {"think_end": FINAL}, "I cannot."),
    ],
)
def test_channels(text, options, reasoning):
    assert with_special_tokens(TEMPLATE, text, **options) == ("Sure.", reasoning, False)


def test_marks_that_no_list_holds_are_found_in_the_template():
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.thinking %}<ponder>{{ m.thinking }}<done>{% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{{ begun }}{% endif %}"
    )
    assert with_special_tokens(template, "<ponder>No.<done>Sure.") == ("Sure.", "No.", False)
    assert with_special_tokens(template, "<ponder>No.") == ("", "No.", True)
    assert with_special_tokens(template, "Sure.") == ("Sure.", None, False)
    begun = {"template_arguments": {"begun": "<ponder>\n"}}
    assert with_special_tokens(template, "No.<done>Sure.", **begun) == ("Sure.", "No.", False)
    assert with_special_tokens(template, "No.", **begun) == ("", "No.", True)


def test_the_answer_of_a_model_that_always_thinks_is_reached_through_an_empty_thought():
    engine = tiny_engine(fast_path="off")
    ids = engine.chat.tokenizer.convert_tokens_to_ids
    prompt, newline = engine.encode_prompt("", "Hi"), engine.chat.encode("\n")[-1]
    assert engine.up_to_answer([prompt]) == [prompt]
    after = {ids("<assistant>"): ids("<think>"), ids("</think>"): newline}

    def think_first(_, __, inputs, output):
        output.logits[0, -1, after.get(int(inputs["input_ids"][0, -1]), 20)] += 1000

    engine.network.model.register_forward_hook(think_first, with_kwargs=True)
    assert engine.up_to_answer([prompt]) == [(*prompt, ids("<think>"), ids("</think>"), newline)]


@pytest.mark.parametrize("arguments", [{"conversation": 1}, {"continue_final_message": True}])
def test_a_template_argument_that_the_library_takes_for_its_own_is_named(arguments):
    with pytest.raises(ModelError, match="--template-arguments"):
        Chat(tiny_tokenizer(), template_arguments=arguments).render("Hi")
