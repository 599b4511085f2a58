"""Finding a table's header below any title, and making rows of the cells under it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import Row, Wanted, fold, is_blank

_USUAL = frozenset({"id", "prompt", "kind", "label", "category", "topic", "response", "completion"})


def header_index(name: str, opening: Sequence[Sequence[object]], wanted: Wanted) -> int | None:
    """The first row with the wanted column, unless that is a title such as `Prompt` above a fuller header."""
    filled = [[str(cell).strip(' "') for cell in row if not is_blank(cell)] for row in opening]
    found = [index for index, cells in enumerate(filled) if wanted.is_among(cells)]
    if not found:
        return None
    first = found[0]
    best = max([first, *(i for i in found if _are_names(filled[i]))], key=lambda i: _likeness(filled[i]))
    if any(filled[first + 1 : best]):
        raise DataError(
            f"{name}: lines {first + 1} and {best + 1} both look like the header. "
            "Keep one header, above all the rows."
        )
    return best


def _likeness(cells: Sequence[str]) -> tuple[int, int]:
    return len(_USUAL.intersection(map(fold, cells))), len(cells)


def _are_names(cells: Sequence[str]) -> bool:
    return _likeness(cells)[0] > 1 or all(len(cell.split()) == 1 for cell in cells)


@dataclass(frozen=True)
class Header:
    cells: Sequence[object]

    @cached_property
    def names(self) -> list[str]:
        return [fold(cell) for cell in self.cells if not is_blank(cell)]

    def row(self, where: str, cells: Sequence[object]) -> Row | None:
        """None for the header again, which joined files repeat."""
        first = next((cell for cell in cells if not is_blank(cell)), "")
        if fold(str(first)[:200]) in self.names:
            names = [fold(cell) for cell in cells if not is_blank(cell)]
            if names == self.names:
                return None
            if sorted(names) == sorted(self.names):
                raise DataError(f"{where}: a second header, in another order. Keep one, above all the rows.")
        # A column with no header may still hold labels.
        pairs = (
            (f"column {number}" if is_blank(name) else name, cell)
            for number, (name, cell) in enumerate(zip_longest(self.cells, cells), 1)
            if not (is_blank(name) and is_blank(cell))
        )
        return Row.of(where, pairs)
