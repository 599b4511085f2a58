"""Other people's text, made safe to show. An error's message needs this before anything heavy is loaded."""

import re

# Controls other than tab and newline, line separators, bidirectional overrides, and lone surrogates.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    r"""Spell out what a terminal would obey or hide, as in `\x1b[2J`. Tabs and newlines stay."""
    return _INVISIBLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
