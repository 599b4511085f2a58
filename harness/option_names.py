"""Messages name the options of `overrefusal`, which have another spelling under `lm_eval`."""

import re

_NAMES = (
    "blocks|column|control|device-map|direction|dtype|encoding|judge|"
    "layer|load-in-4bit|load-in-8bit|method|mirror|norm|prompts|think-end-token|towards|train|"
    "trust-remote-code|vector"
)
# Text in backticks is a command to be typed as it stands.
_OPTION = re.compile(rf"`[^`]*`|(?<!\S)--({_NAMES})(?![\w-])")


def in_lm_eval_terms(message: str) -> str:
    message = message.replace("--max-new-tokens", "max_gen_toks in --gen_kwargs")
    names = dict.fromkeys(filter(None, _OPTION.findall(message)))
    spellings = " and ".join(f"--{name} is {name.replace('-', '_')}=" for name in names)
    return f"{message} In --model_args, {spellings}." if names else message
