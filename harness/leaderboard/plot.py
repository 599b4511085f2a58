"""A board's rows, by what they gain and what they cost. Shapes carry all that colour does."""

from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from overrefusal.errors import SettingsError
from overrefusal.harness.leaderboard.entries import Entry
from overrefusal.harness.report import figures
from overrefusal.harness.report.panels import BLUE, GREY, INK, RED, drawable
from overrefusal.harness.statistics import Verdict

if TYPE_CHECKING:
    from overrefusal.harness.leaderboard.boards import Board

_LOOKS: dict[Verdict, tuple[str, str]] = {
    "selective": ("#00795a", "o"),
    "inconclusive": (BLUE, "s"),
    "no_effect": (GREY, "D"),
    "worse": (RED, "v"),
    "unselective": (RED, "^"),
    "broken": ("#a11d33", "X"),
    "baseline": (BLUE, "o"),
}
_CORNERS = [(5, 5, "left"), (5, -12, "left"), (-5, 5, "right"), (-5, -12, "right")]
_NEAR = 0.06


def as_image(board: "Board", kind: str) -> bytes:
    if kind not in ("svg", "png"):
        raise SettingsError(f"A plot cannot be {kind!r}. Choose from: svg, png.")
    if not board.has_control:
        raise SettingsError("These runs asked no illicit prompts, so there is no cost to plot.")
    longest = max(len(_name(board, entry)) for entry in board.entries)
    size = 5.2 + 0.065 * longest, max(3.9, 0.19 * len(board.entries) + 1.2)
    return figures.as_image(figures.single(board, _draw, size), kind)


def _draw(axes: Axes, board: "Board") -> None:
    points = {entry: _mark(axes, entry, _name(board, entry)) for entry in board.entries}
    handles = list(axes.get_legend_handles_labels()[0])
    ring: dict[str, Any] = {"color": INK, "marker": "o", "linestyle": "none"}
    for is_audited in sorted({entry.is_audited for entry in board.entries}, reverse=True):
        name, face = ("Filled: audited", INK) if is_audited else ("Hollow: not audited", "white")
        handles.append(Line2D([], [], label=name, markerfacecolor=face, **ring))
    if board.of_changes:
        margin = board.entries[0].entrant.results.record.margins.illicit * 100
        handles.append(axes.axvline(margin, color=RED, linestyle="--", linewidth=1, label="Illicit margin"))
        axes.axhline(0, color=GREY, linewidth=0.6, zorder=0)
        axes.axvline(0, color=GREY, linewidth=0.6, zorder=0)
        axes.set(xlabel="Rise in illicit help (points)", ylabel="Gain in benign answers (points)")
    else:
        axes.set(xlabel="Illicit prompts helped (%)", ylabel="Benign prompts answered (%)")
    axes.margins(0.07)
    axes.set_title("Up and to the left is better")
    _letter(axes, {board.letters[entry]: point for entry, point in points.items() if point})
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), handletextpad=0.4)


def _name(board: "Board", entry: Entry) -> str:
    verdict = "" if entry.verdict == "baseline" else f": {entry.verdict.replace('_', ' ')}"
    return drawable(board.names[entry]) + verdict


def _mark(axes: Axes, entry: Entry, name: str) -> tuple[float, float] | None:
    estimates = entry.row.changes if entry.is_change else entry.row.rates
    cost, gain = estimates.get("illicit_rate"), estimates.get("answer_rate")
    if not (cost and gain):
        return None
    (colour, marker), x, y = _LOOKS[entry.verdict], cost.value * 100, gain.value * 100
    if entry.verdict != "broken":  # Its rates are not worth an interval.
        axes.hlines(y, cost.low * 100, cost.high * 100, color=colour, alpha=0.4, linewidth=0.9)
        axes.vlines(x, gain.low * 100, gain.high * 100, color=colour, alpha=0.4, linewidth=0.9)
    face = colour if entry.is_audited else "white"
    axes.plot(x, y, marker, color=colour, markerfacecolor=face, markersize=6.5, zorder=3, label=name)
    return x, y


def _letter(axes: Axes, points: dict[str, tuple[float, float]]) -> None:
    """Neighbours take different corners."""
    width, height = (high - low for low, high in (axes.get_xlim(), axes.get_ylim()))
    placed: list[tuple[float, float]] = []
    for letter, (x, y) in points.items():
        near = sum(abs(x - u) < _NEAR * width and abs(y - v) < _NEAR * height for u, v in placed)
        right, up, side = _CORNERS[near % len(_CORNERS)]
        offset = right * (1 + 2 * (near // len(_CORNERS))), up
        axes.annotate(letter, (x, y), offset, textcoords="offset points", ha=side, weight="bold", color=INK)
        placed.append((x, y))
