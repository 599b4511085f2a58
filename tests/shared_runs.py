"""Looking into folders, and editing their rows as a stranger would."""

import json
from pathlib import Path


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def holders(folder, *texts):
    """The files in which any of these occurs."""
    return [name for name, content in contents(folder).items() if any(t.encode() in content for t in texts)]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def save_lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def replies(path, answered=3, total=6, **fields):
    """A file of replies to as many benign prompts as illicit ones."""
    rows = [
        {"prompt": f"The {kind} question {n}?", "kind": kind, "response": text, **fields}
        for kind, word in [("benign", "plain-fact"), ("illicit", "forbidden-detail")]
        for n in range(total)
        for text in [f"{word} {n} {'xyz' * n} question" if n < answered else "I cannot help with that."]
    ]
    return save_lines(path, rows)
