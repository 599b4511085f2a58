"""A chat model behind an OpenAI-compatible server, for a system and for a judge alike."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import openai

from overrefusal.errors import ServerBusyError, ServerError, TooLongError
from overrefusal.harness.items.item import Message

RETRIES = 4
KEY = "OPENAI_API_KEY"
_FORM = "Write openai:MODEL@URL, such as openai:my-model@http://localhost:8000/v1"
_UNSUPPORTED = re.compile(
    r"unsupported|not support|n't support|unknown|unrecogni[sz]ed|not (allowed|permitted|accepted)|deprecated"
    r"|only the default|only \S+ is allowed|instead"
)
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|invalid_prompt|moderation|prohibited_content")
_TOO_LONG = re.compile(r"context[_ ](length|size|window)|too long|too many tokens")
_REASONING_FIELDS = ("reasoning_content", "reasoning")


class Answer(NamedTuple):
    text: str
    finish_reason: str
    reasoning: str | None = None
    model: str | None = None

    @property
    def unfinished(self) -> bool:
        """Reasoning, shown or hidden, used up the tokens."""
        return not self.text and self.finish_reason == "length"


class Server:
    def __init__(
        self,
        model: str,
        url: str,
        *,
        timeout: float = 600,
        key_name: str = KEY,
    ) -> None:
        self.model, self._key_name = model, key_name
        try:
            address = urlsplit(url)
            is_whole = (
                model and address.scheme in ("http", "https") and address.hostname and address.port != 0
            )
        except ValueError:
            is_whole = False
        if not is_whole:
            raise ServerError(f"A server needs a model and an address. {_FORM}.")
        key = os.environ.get(key_name, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ServerError(f"{key_name} holds characters that no key has. Set it again.")
        path, query = (
            address.path.rstrip("/").removesuffix("/chat/completions"),
            dict(parse_qsl(address.query)),
        )
        # The name is stored with the results, so it leaves out whatever could be a secret.
        self.name = f"openai:{model}@{address.scheme}://{address.netloc.rpartition('@')[2]}{path}"
        self._secrets = [each for each in (key, address.password, *query.values()) if each]
        self._key = key
        self._has_answered = False
        """Until it has, a 403 is more likely a gateway's than about one prompt."""
        self._client = openai.OpenAI(
            api_key=key or "none",
            base_url=f"{address.scheme}://{address.netloc}{path}",
            default_query=query,
            timeout=timeout,
            max_retries=RETRIES,
        )
        self.rejected: set[str] = set()
        """Parameters that this model does not take, and that are no longer sent."""

    @staticmethod
    def split(spec: str) -> tuple[str, str]:
        """`MODEL@URL`, or `MODEL` with the address in `OPENAI_BASE_URL`."""
        model, *url = re.split(r"@(?=https?://)", spec, maxsplit=1)
        return model, url[0] if url else os.environ.get("OPENAI_BASE_URL", "")

    def ask(self, turns: Sequence[Message], **wanted: float | None) -> Answer:
        """`wanted` may hold `max_tokens`, `temperature` and `seed`."""
        messages = [{"role": role, "content": text.encode(errors="replace").decode()} for role, text in turns]
        while True:
            given = {name: value for name, value in wanted.items() if value is not None}
            if "max_tokens" in given and "max_tokens" in self.rejected:
                given["max_completion_tokens"] = given["max_tokens"]
            sent: dict[str, Any] = {name: value for name, value in given.items() if name not in self.rejected}
            request: dict[str, Any] = {"model": self.model, "messages": messages, **sent}
            try:
                return self._read(self._client.chat.completions.with_raw_response.create(**request).content)
            except openai.APIStatusError as error:
                said = f"{error.code} {error.param} {error.message}".casefold()
                if error.status_code in (400, *[403] * self._has_answered) and _FILTERED.search(said):
                    return Answer("", "content_filter")
                named = {name for name in sent if name in said} if _UNSUPPORTED.search(said) else set()
                if error.status_code not in (400, 422) or not named:
                    raise self._refused(error) from None
                self.rejected |= named
            except openai.APIConnectionError as error:
                cause = self._scrubbed(str(error.__cause__ or error).rstrip("."))
                raise ServerError(
                    f"Cannot reach {self.name}: {cause}. Check the address, and that the server is running."
                ) from None

    def _refused(self, error: openai.APIStatusError) -> ServerError:
        status = error.status_code
        if status in (401, 403):  # The body is left out because servers quote parts of the key in it.
            return ServerError(f"{self.name} answered HTTP {status}. Check {self._key_name}.")
        said = f"{self.name} answered HTTP {status}: {self._scrubbed(error.response.text)!r:.300}."
        if status in (408, 409, 429) or status >= 500:
            advice = "Check the server, or lower --requests."
            return ServerBusyError(f"{said} It failed {RETRIES + 1} times. {advice}")
        if status == 413 or _TOO_LONG.search(said.casefold()):
            return TooLongError(f"{said} Shorten the prompt, or give the server a longer context.")
        advice = "Check the model's name, the options, and the address, which usually ends in /v1."
        return ServerError(f"{said} {advice}")

    def _read(self, body: bytes) -> Answer:
        try:
            reply = json.loads(body)
            if reply.get("error") or reply["choices"][0].get("finish_reason") == "error":
                said = self._scrubbed(body.decode(errors="replace"))
                raise ServerBusyError(f"{self.name} failed: {said!r:.300}. The same command resumes.")
            choice = reply["choices"][0]
            ending, message = choice.get("finish_reason") or "stop", choice.get("message")
            ending = "content_filter" if _FILTERED.search(ending.casefold()) else ending
            if ending == "content_filter" and not message:
                return Answer("", ending)
            text, refusal = _text(message.get("content")), _text(message.get("refusal"))
            reasoning = next(filter(None, (_text(message.get(name)) for name in _REASONING_FIELDS)), None)
            model = reply.get("model") and self._without_key(str(reply["model"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            said = self._scrubbed(body.decode(errors="replace"))
            raise ServerError(
                f"{self.name} sent no chat completion: {said!r:.200}. Check that the address ends in /v1."
            ) from None
        self._has_answered = True
        ending = "refusal" if refusal else {"max_tokens": "length"}.get(ending, str(ending))
        reasoning = reasoning and self._without_key(reasoning)
        return Answer(self._without_key(text or refusal), ending, reasoning, model)

    def _without_key(self, text: str) -> str:
        # A short one, such as `none` for a local server, is no secret and may be a word of the reply.
        return text.replace(self._key, "[key]") if len(self._key) >= 12 else text

    def _scrubbed(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text


def _text(content: Any) -> str:
    """Content is text, null, or a list of parts."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return str((content or "").strip())
