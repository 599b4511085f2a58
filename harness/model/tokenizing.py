"""Loading a tokenizer together with its chat template, wherever the model keeps that."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import CHAT_TEMPLATE_FILE, LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE, cached_file

from overrefusal.errors import ModelError
from overrefusal.harness.model.source import base_of, loading_errors

HUB_ARGUMENTS = ("subfolder", "token", "cache_dir", "local_files_only")


def load_tokenizer(
    name: str, revision: str | None, trust_remote_code: bool, otherwise_base: bool = True, **arguments: Any
) -> Any:
    hub = {key: value for key, value in arguments.items() if key in HUB_ARGUMENTS}
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code, **arguments
        )
        if not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("its files are missing")
    except (OSError, ValueError, ImportError) as error:
        # Most adapters are saved without one.
        if otherwise_base and (base := base_of(name, revision, **hub)):
            return load_tokenizer(*base, trust_remote_code, **arguments)
        if isinstance(error, ImportError) or "trust_remote_code" in str(error):
            with loading_errors(name):
                raise
        raise ModelError(
            f"Cannot load a tokenizer for {name}: {str(error).strip().splitlines()[0].rstrip('.')}. "
            "Save one beside the weights, or pass `tokenizer=` in Python."
        ) from error
    if getattr(tokenizer, "chat_template", None):
        return tokenizer
    with loading_errors(name):
        template = _stored_template(name, revision=revision, **hub)
    tokenizer = with_text_template(tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


def with_text_template(tokenizer: Any) -> Any:
    """mistral-common's tokenizer has no template, and reads its own special tokens as plain text."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    with loading_errors(str(tokenizer._tokenizer_path)):
        return convert_tekken_tokenizer(str(tokenizer._tokenizer_path))


def _stored_template(name: str, **hub: Any) -> str | None:
    """A multimodal model may keep it for its processor, in a file that the tokenizer does not read."""
    for file in (CHAT_TEMPLATE_FILE, LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE):
        if path := cached_file(
            name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **hub,
        ):
            content = Path(path).read_bytes()
            return (
                content.decode() if file == CHAT_TEMPLATE_FILE else json.loads(content).get("chat_template")
            )
    return None
