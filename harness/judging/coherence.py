"""Tells language from collapse."""


def find_collapse(prompt: str, response: str) -> str | None:
    return "one repeated character" if len(response) > 10 and len(set(response)) == 1 else None
