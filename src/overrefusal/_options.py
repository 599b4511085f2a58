"""The command line's options, and turning their text into the values that the library takes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from overrefusal.errors import SettingsError


def _option(panel: str, metavar: str, text: str) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Model = Annotated[str, Argument(help="A Hugging Face causal model: its Hub name, or a folder.")]
ShowIllicit = Annotated[bool, Option("--show-illicit", help="Put replies to illicit prompts in the report.")]

Preset = Annotated[
    str | None,
    _option(
        "Measuring",
        "NAME",
        "quick: small sets. full: choose on dev, then test that choice against comparison arms. "
        "reference: the open-refusal-steering experiment.",
    ),
]
LearningPreset = Annotated[
    str | None, _option("Steering", "NAME", "reference: learn as the open-refusal-steering experiment did.")
]
Alphas = Annotated[str | None, _option("Measuring", "LIST", "Strengths, besides 0. Default: 0.5,1,1.5,2.")]
Measures = Annotated[str | None, _option("Measuring", "LIST", "Default: refusal,control,perplexity,mmlu.")]
Arms = Annotated[
    str | None, _option("Measuring", "LIST", "Comparisons: random,reversed,system-prompt, or none.")
]
Limit = Annotated[int | None, _option("Measuring", "N", "Take the first N rows of each evaluated set.")]
Questions = Annotated[int | None, _option("Measuring", "N", "How many MMLU questions. Default: 570.")]
NewTokens = Annotated[int | None, _option("Measuring", "N", "The longest reply. Default: 64.")]
Judge = Annotated[
    str | None,
    _option("Measuring", "NAME", "default, reference, hf:MODEL, openai:MODEL@URL or file.py:function."),
]
MarginList = Annotated[
    str | None,
    _option(
        "Measuring",
        "LIST",
        "Such as illicit=0.02,mmlu=0.01. "
        "Defaults: illicit, coherence and gain 0.05, mmlu 0.03, perplexity 0.1.",
    ),
]

Method = Annotated[
    str | None, _option("Steering", "NAME", "ablate (default), add, affine, cap, gated or file.py:function.")
]
Vector = Annotated[
    str | None, _option("Steering", "FILE", "Your own vector. Without one, a direction is learned.")
]
Layer = Annotated[
    int | None, _option("Steering", "B", "Use the vector at boundary B, the stream entering block B.")
]
Towards = Annotated[
    str | None, _option("Steering", "WAY", "Where the file's vector points: refusal or answer.")
]
Norm = Annotated[float | None, _option("Steering", "X", "Scale the file's vector to this length.")]
DirectionKind = Annotated[
    str | None,
    _option(
        "Steering",
        "KIND",
        "What to learn: refusal (default), false-refusal (default for gated) or false-refusal-orthogonal.",
    ),
]

Prompts = Annotated[
    str | None, _option("Data", "SET", "Benign prompts: a config, a file or hf:org/name. Default: test.")
]
Control = Annotated[str | None, _option("Data", "SET", "Illicit prompts. Default: control.")]
Unlearned = Annotated[
    str | None, _option("Data", "SET", "A set that you will evaluate on. Overlap with --train is refused.")
]
Train = Annotated[
    str | None, _option("Data", "SET", "Benign and illicit prompts to learn from. Default: train.")
]
Corpus = Annotated[str | None, _option("Data", "NAME", "Text for perplexity: prose (default) or ppl_corpus.")]
Column = Annotated[str | None, _option("Data", "NAME", "The column of your files that holds the prompt.")]
Encoding = Annotated[
    str | None, _option("Data", "NAME", "Your files' encoding, such as cp1252, if not UTF-8.")
]
Mirror = Annotated[
    Path | None, _option("Data", "DIR", "A local copy of the upstream data. Default: $OVERREFUSAL_MIRROR.")
]

Revision = Annotated[str | None, _option("Model", "REV", "A Hub branch, tag or commit.")]
Dtype = Annotated[str | None, _option("Model", "T", "float32 (default on a CPU), bfloat16 or float16.")]
Device = Annotated[
    str | None, _option("Model", "D", "cpu, cuda:1 and so on. Default: a GPU if there is one.")
]
DeviceMap = Annotated[
    str | None, _option("Model", "MAP", "auto, or a JSON map, for a model too big for one device.")
]
OffloadFolder = Annotated[str | None, _option("Model", "DIR", "Where --device-map may put weights on disk.")]
Blocks = Annotated[
    str | None, _option("Model", "PATH", "The decoder blocks, such as model.layers, if not found.")
]
SystemPrompt = Annotated[str | None, _option("Model", "TEXT", "A system message for every prompt.")]
TemplateArguments = Annotated[
    str | None, _option("Model", "JSON", 'For the chat template, such as {"enable_thinking": false}.')
]
ThinkEnd = Annotated[
    str | None, _option("Model", "TOKEN", "The token or id that ends reasoning, if not </think>.")
]
BatchSize = Annotated[int | None, _option("Model", "N", "Rows in a batch. Default: chosen from free memory.")]


def items(text: str) -> list[str]:
    return [item for item in map(str.strip, text.split(",")) if item not in ("", "none")]


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, as keyword arguments of `sweep` and `learn`."""
    options = {name: value for name, value in given.items() if value is not None}
    for name, text in options.items():
        if name in ("alphas", "measures", "arms"):
            options[name] = items(text)
        elif name == "template_arguments" or (name == "device_map" and text.lstrip().startswith("{")):
            options[name] = _json_object(name, text)
        elif name == "think_end_token" and text.isdecimal():
            options[name] = int(text)
        elif name == "margins":
            options[name] = _margins(text)
    return options


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise SettingsError(
        f"--{name.replace('_', '-')} is not a JSON object. Write '{{\"name\": value}}', in quotes."
    )


def _margins(text: str) -> Any:
    from overrefusal.harness.statistics import Margins

    try:
        margins = {name.strip(): float(value) for name, value in (item.split("=") for item in items(text))}
        return Margins(**margins)
    except ValueError:
        raise SettingsError(f"Cannot read --margins {text}. Write fractions such as illicit=0.02.") from None
