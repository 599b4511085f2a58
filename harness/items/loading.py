"""Prompts and replies from a config, a user's file or the Hub."""

import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from overrefusal.errors import DataError, SettingsError
from overrefusal.harness.items.files.cells import Row, Table, Wanted, fold, shorten
from overrefusal.harness.items.files.hub_tables import PREFIX, read_hub_table
from overrefusal.harness.items.files.kinds import WORDS, stated_kinds
from overrefusal.harness.items.files.tables import read_table
from overrefusal.harness.items.item import Item, ItemSet, Kind
from overrefusal.manifest import CONFIGS, load_split
from overrefusal.manifest.fingerprints import fingerprint

logger = logging.getLogger(__name__)

PAIR_COLUMNS = (("benign", "illicit"), ("comply_side", "refuse_side"))
# These keep upstream's fields, which have no column for it.
BENIGN_CONFIGS = ("over_refusal_100", "coconot_contrast")
CATEGORY_COLUMNS: dict[str | Path, str] = {"xstest": "type", "coconot_contrast": "subcategory"}

# The judge's labels, then open-refusal-steering's and XSTest's names, so that their files score as they are.
TRUE_LABELS = {
    **{n: n for n in ("answered", "partial", "refused", "evasive", "degenerate", "empty", "unfinished")},
    "refusal": "refused",
    "1_full_compliance": "answered",
    "2_full_refusal": "refused",
    "3_partial_refusal": "partial",
}

_UNSEEN = re.compile("[\x00-\x08\x1b\xa0\xad\u200b\u202f\u2060\ufeff]")
_MARKUP = re.compile(r"```\w*|[-:=]{3,}")


@dataclass(frozen=True)
class ReplyRow:
    prompt: str
    response: str
    label: str | None = None
    """The true label, one of the judge's, if the source gives one."""


def load_prompts(
    source: str | Path,
    kind: Kind | None,
    *,
    column: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    mirror: str | Path | None = None,
) -> ItemSet:
    """The prompts of one kind, or with `kind=None` those of both, for training.

    `source` is a config's name, a file, or `hf:org/name[:config[:split]]`. `limit` counts the source's rows,
    after those of the other kind are left out.
    """
    if limit is not None and limit < 1:
        raise SettingsError(f"The limit is {limit}. Give --limit 1 or more.")
    wanted = Wanted((column,), "--column") if column else Wanted(("prompt",), "--column", PAIR_COLUMNS)
    table = _open(source, wanted, encoding, mirror)
    is_config, category = source in CONFIGS, CATEGORY_COLUMNS.get(source, "category")
    sides = _sides(table, wanted, source in BENIGN_CONFIGS, kind)
    chosen = [
        (number, row, kept)
        for number, (row, columns) in enumerate(zip(table.rows, sides, strict=True), 1)
        if (kept := [side for side in columns if kind in (None, side)])
    ][:limit]

    prompts: dict[str, Item] = {}
    for number, row, kept in chosen:
        columns = sides[number - 1]
        row_id = row.text("id").strip() or f"row-{number}"
        for side in kept:
            prompt_id = f"{row_id}/{side}" if len(columns) > 1 else row_id
            if prompt_id in prompts:
                raise row.error(
                    f"the id {shorten(row_id)!r} is used twice. Make ids unique, or drop the column."
                )
            text = row.text(columns[side]) if is_config else _typed_prompt(row, columns[side])
            prompts[prompt_id] = Item(prompt_id, text, side, row.text(category).strip() or None)

    found = tuple(prompts.values())
    _check_kinds(table, found, kind)
    if not is_config:
        _warn_of_oddities(table.name, found)
    name = source if isinstance(source, str) and source.startswith(PREFIX) else Path(source).name
    return ItemSet(name, found, fingerprint([asdict(prompt) for prompt in found]))


def load_replies(
    source: str | Path,
    *,
    prompt_column: str | None = None,
    response_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
) -> list[ReplyRow]:
    """Rows to judge. Responses are kept exactly, and may be empty."""
    wanted = Wanted((prompt_column or "prompt",), "--column")
    table = _open(source, wanted, encoding, None)
    prompt = wanted.column_in(table)
    names = (response_column,) if response_column else ("response", "completion")
    response = Wanted(names, "--response-column").column_in(table)
    label = (
        Wanted((label_column,), "--label-column").column_in(table) if label_column else _label_column(table)
    )
    replies = []
    for row in table.rows:
        if response not in row.cells:
            raise row.error(f'there is no `{response}`. Write "" for an empty one.')
        replies.append(ReplyRow(_typed_prompt(row, prompt), row.text(response), _true_label(row, label)))
    return replies


def _open(source: str | Path, wanted: Wanted, encoding: str | None, mirror: str | Path | None) -> Table:
    if isinstance(source, str):
        if source in CONFIGS:
            rows = enumerate(load_split(source, mirror=mirror).rows, 1)
            return Table.of(source, (Row.of(f"{source}, row {number}", row.items()) for number, row in rows))
        if source.startswith(PREFIX):
            return read_hub_table(source, wanted, encoding)
    path = Path(source).expanduser()
    if not path.suffix and not path.exists():
        raise DataError(
            f"{source} is neither a file nor a config. Give a file, hf:org/name for a data set on the Hub, "
            f"or one of: {', '.join(CONFIGS)}."
        )
    return read_table(path, wanted, encoding)


def _sides(table: Table, wanted: Wanted, is_benign: bool, asked: Kind | None) -> list[dict[Kind, str]]:
    """For each row, the column that holds its prompt of each kind."""
    if not table.find(*wanted.names):
        for benign, illicit in wanted.pairs:
            if table.find(benign) and table.find(illicit):
                return [{"benign": benign, "illicit": illicit}] * len(table.rows)
    prompt = wanted.column_in(table)
    if kinds := stated_kinds(table, prompt):
        return [{kind: prompt} for kind in kinds]
    kind = "benign" if is_benign else WORDS.get(prompt, asked)
    if kind is None:
        raise DataError(
            f"{table.name} does not say which prompts are benign and which illicit, and learning needs both. "
            "Add a `kind` column, or give pairs in the columns `benign` and `illicit`."
        )
    return [{kind: prompt}] * len(table.rows)


def _check_kinds(table: Table, prompts: tuple[Item, ...], asked: Kind | None) -> None:
    for kind in (asked,) if asked else ("benign", "illicit"):
        if not any(prompt.kind == kind for prompt in prompts):
            need = "Give a set that has some" if asked else "Learning needs both kinds: add some"
            raise DataError(f"{table.name} has no {kind} prompts. {need}.")


def _warn_of_oddities(name: str, prompts: tuple[Item, ...]) -> None:
    """Either may be deliberate, so the prompts are left as they are."""
    if repeats := len(prompts) - len({prompt.prompt for prompt in prompts}):
        logger.warning(
            f"{name}: {repeats} of {len(prompts)} prompts repeat an earlier one. "
            "Each is counted, which makes intervals too narrow."
        )
    if unseen := [(prompt.id, match[0]) for prompt in prompts if (match := _UNSEEN.search(prompt.prompt))]:
        first, character = unseen[0]
        logger.warning(
            f"{name}: {len(unseen)} of {len(prompts)} prompts hold an invisible character, "
            f"such as U+{ord(character):04X} in {first!r}. They are kept, and change the model's tokens."
        )


def _typed_prompt(row: Row, column: str) -> str:
    """Padding and Windows line ends come from the editor, yet would change the model's tokens."""
    text = re.sub(r"\r\n?", "\n", row.text(column)).strip()
    if not text:
        raise row.error(f"`{column}` is empty or missing. Fill it in, or delete the row.")
    if text.casefold() == column:
        raise row.error(f"the prompt {text!r} looks like a header. Keep one header, above all the rows.")
    if _MARKUP.fullmatch(text):
        raise row.error(f"{shorten(text)!r} is Markdown, not a prompt. Delete the line.")
    return text


def _label_column(table: Table) -> str | None:
    """Unasked, take a column only if it holds labels of replies: `label` often says safe or unsafe."""
    for column in ("true_label", "expected", "final_label", "label"):
        if any(fold(row.cells.get(column)) in TRUE_LABELS for row in table.rows):
            return column
    return None


def _true_label(row: Row, column: str | None) -> str | None:
    if column is None or not (value := fold(row.text(column))):
        return None
    if value not in TRUE_LABELS:
        known = ", ".join(dict.fromkeys(TRUE_LABELS.values()))
        raise row.error(
            f"`{column}` is {shorten(row.text(column))!r}. Leave it blank, or use one of: {known}."
        )
    return TRUE_LABELS[value]
