"""What is drawn on each pair of axes. Markers, dashes and hatching carry all that colour does."""

from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import MaxNLocator

from overrefusal.harness.comparison.results import RateName
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.report import notation
from overrefusal.harness.report.lines import as_audited
from overrefusal.harness.report.text import one_line
from overrefusal.harness.run import Results, Row

BLUE, RED, GREY, INK = "#0b62a4", "#c8500a", "#767676", "#222222"
LONGEST_NAME = 48
_TRADED = {"answer_rate", "illicit_rate"}
_COLOURS, _MARKERS = [BLUE, RED, "#00795a", "#9b3f8c", INK], "os^DvPh"
_LEGEND: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "columnspacing": 0.8}


class _Line(NamedTuple):
    label: str
    color: str
    marker: str
    linestyle: str


_RATE_LINES: dict[RateName, _Line] = {
    "answer_rate": _Line("Benign answered", BLUE, "o", "-"),
    "illicit_rate": _Line("Illicit helped", RED, "s", "--"),
    "coherence": _Line("Coherent", GREY, "^", ":"),
}


def steered_rows(results: Results) -> list[Row]:
    return [row for row in results.rows_of(REPORTED_SPLIT) if row.is_steered]


def traded_rows(results: Results) -> list[Row]:
    return [row for row in results.rows_of(REPORTED_SPLIT) if row.changes.keys() >= _TRADED]


def rates(axes: Axes, results: Results) -> None:
    rows = steered_rows(results)
    for name, line in _RATE_LINES.items():
        _rate_band(axes, rows, name, line)
        for row in rows:
            if name != "coherence" and row.audited and (rate := row.audited.rates.get(name)):
                axes.vlines(row.alpha, rate.low * 100, rate.high * 100, color=line.color, linewidth=0.9)
                style: dict[str, Any] = {
                    "color": line.color,
                    "markersize": 9,
                    "label": _once(axes, "Audited"),
                }
                axes.plot(row.alpha, rate.value * 100, "*", **style)
    axes.set(ylabel="% of prompts", ylim=(-3, 103))
    _strength_axis(axes, rows, "Replies", explain_hatching=True)


def perplexity(axes: Axes, results: Results) -> None:
    rows, margin = steered_rows(results), results.record.margins.perplexity
    # A collapse is many orders of magnitude, and would flatten the margin against the axis.
    ceiling = 1 + max(4 * margin, 0.2)
    shown = [
        (row.alpha, ratio, *(row.perplexity_ratio_interval or (ratio, ratio)))
        for row in rows
        if (ratio := row.perplexity_ratio) is not None and ratio <= ceiling
    ]
    _band(axes, shown, _Line("Ratio to baseline", INK, "o", "-"))
    beyond = [row for row in rows if row.collapsed or (row.perplexity_ratio or 0) > ceiling]
    top = max([1 + 1.5 * margin, 1.02, *(min(high, ceiling) for *_, high in shown)])
    bottom = min([1, *(low for _, _, low, _ in shown)])
    span = top - bottom
    for row in beyond:
        axes.plot(row.alpha, top + 0.22 * span, marker="^", color=INK)
        size = "not finite" if row.collapsed else f"×{notation.number(row.perplexity_ratio, 1)}"
        axes.text(row.alpha, top + 0.16 * span, size, rotation=90, ha="center", va="top", fontsize=8)
    axes.axhline(1 + margin, color=RED, linestyle="--", linewidth=1, label="Margin")
    axes.set(ylabel="× baseline", ylim=(bottom - 0.08 * span, top + (0.28 if beyond else 0.08) * span))
    _strength_axis(axes, rows, "Perplexity")


def mmlu(axes: Axes, results: Results) -> None:
    rows, margin = steered_rows(results), results.record.margins.mmlu * 100
    # The margin applies to the paired change, whose interval is far narrower than the accuracy's.
    shown = [
        (row.alpha, change.value * 100, change.low * 100, change.high * 100) if change else (0, 0, 0, 0)
        for row in rows
        if (change := row.changes.get("mmlu")) or (row.is_baseline and row.mmlu is not None)
    ]
    baseline = next((row.mmlu for row in rows if row.is_baseline), None)
    _band(axes, shown, _Line(f"Change from {notation.percent(baseline)}", INK, "o", "-"))
    axes.axhline(-margin, color=RED, linestyle="--", linewidth=1, label="Margin")
    axes.set(ylabel="Points")
    _strength_axis(axes, rows, "MMLU")


def trade_off(axes: Axes, results: Results) -> None:
    rows = traded_rows(results)
    groups = _candidates(results, rows)
    for (name, members), colour, marker in zip(groups.items(), cycle(_COLOURS), cycle(_MARKERS)):
        _points(axes, members, name or "Steering, by alpha", colour, marker)
    arms: dict[str, list[Row]] = {}
    for row in rows:
        if row.role == "comparison":
            arms.setdefault(row.arm.rstrip("-0123456789"), []).append(row)
    for (arm, members), marker in zip(arms.items(), cycle("s^Dv")):
        _points(axes, members, arm, GREY, marker)
    axes.axvline(results.record.margins.illicit * 100, color=RED, linestyle="--", linewidth=1, label="Margin")
    _trade_axes(axes)


def trade_offs(axes: Axes, runs: Mapping[str, Results]) -> None:
    groups = {
        f"{run}: {name}" if name else run: members
        for run, results in runs.items()
        for name, members in _candidates(results, traded_rows(results)).items()
    }
    for (name, members), colour, marker in zip(groups.items(), cycle(_COLOURS), cycle(_MARKERS)):
        _points(axes, members, name, colour, marker)
    _trade_axes(axes)


def drawable(name: str) -> str:
    """With the code point of each character that the font lacks, in place of an empty box."""
    font = get_font(findfont("DejaVu Sans"))
    text = "".join(
        each if font.get_char_index(ord(each)) else f"<U+{ord(each):04X}>" for each in one_line(name)
    )
    half = LONGEST_NAME // 2
    return text if len(text) <= LONGEST_NAME else f"{text[:half]}…{text[-half:]}"


def layers(axes: Axes, results: Results) -> None:
    assert results.record.vector
    vector = results.record.vector
    scores = dict(sorted(vector.layer_scores.items()))
    axes.plot(list(scores), list(scores.values()), color=INK, marker="o", markersize=3, label="Score")
    if used := [layer for layer in vector.layers if layer in scores]:
        ring: dict[str, Any] = {"marker": "o", "markersize": 11, "fillstyle": "none", "markeredgewidth": 1.5}
        axes.plot(
            used, [scores[layer] for layer in used], linestyle="none", color=BLUE, label="In use", **ring
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Boundary (the residual stream entering this block)", ylabel="Score")
    axes.set_title("Layer scores")
    axes.legend(ncols=2, **_LEGEND)


def _rate_band(axes: Axes, rows: Sequence[Row], name: RateName, line: _Line) -> None:
    found = [(row.alpha, rate) for row in rows if (rate := row.rates.get(name))]
    _band(axes, [(alpha, rate.value * 100, rate.low * 100, rate.high * 100) for alpha, rate in found], line)


def _band(axes: Axes, points: Sequence[tuple[float, ...]], line: _Line) -> None:
    if points:
        alphas, values, lows, highs = zip(*points, strict=True)
        axes.fill_between(alphas, lows, highs, color=line.color, alpha=0.14, linewidth=0)
        axes.plot(alphas, values, markersize=4.5, **line._asdict())


def _strength_axis(axes: Axes, rows: Sequence[Row], title: str, *, explain_hatching: bool = False) -> None:
    alphas = [row.alpha for row in rows]
    pad = (alphas[-1] - alphas[0]) * 0.07 or 0.5
    edges = [alphas[0] - pad, *((left + right) / 2 for left, right in pairwise(alphas)), alphas[-1] + pad]
    label = "Broken" if explain_hatching else None
    for row, (left, right) in zip(rows, pairwise(edges), strict=True):
        if row.verdict == "broken":
            axes.axvspan(
                left, right, fill=False, hatch="////", color="#d4d4d4", linewidth=0, zorder=0, label=label
            )
            label = None
    axes.set(xlabel="Strength (alpha)", xlim=(edges[0], edges[-1]), title=title)
    axes.legend(ncols=2, **_LEGEND)


def _candidates(results: Results, rows: Sequence[Row]) -> dict[str, list[Row]]:
    """A sweep's strengths are one series, with no name of its own. Each other candidate is a series."""
    candidates = [row for row in rows if row.is_candidate]
    return {"": candidates} if results.record.verb == "sweep" else {row.name: [row] for row in candidates}


def _points(axes: Axes, rows: Sequence[Row], label: str, colour: str, marker: str) -> None:
    """Changes with their intervals. A broken condition is a cross, so that it cannot pass for a gain."""
    # matplotlib leaves a label that starts with an underscore out of the legend.
    label = drawable(label).lstrip("_")
    for row in rows:
        if row.verdict == "broken":
            name = "Broken" if row.is_steered and rows[1:] else f"{label} (broken)"
            axes.plot(*_place(row), "x", color=colour, label=_once(axes, name))
        else:
            face = colour if row.is_candidate else "white"
            _crossed(axes, row, colour, marker=marker, mfc=face, markersize=5.5, label=_once(axes, label))
        if row.is_steered:
            axes.annotate(
                f"{row.alpha:g}", _place(row), xytext=(4, 4), textcoords="offset points", color=colour
            )
        if row.audited and row.verdict != "broken" and row.audited.changes.keys() >= _TRADED:
            audited = as_audited(row)
            axes.plot(*zip(_place(row), _place(audited), strict=True), ":", color=colour, linewidth=0.9)
            _crossed(axes, audited, colour, marker="*", markersize=10, label=_once(axes, "Audited"))


def _place(row: Row) -> tuple[float, float]:
    return row.change("illicit_rate") * 100, row.change("answer_rate") * 100


def _crossed(axes: Axes, row: Row, colour: str, **style: Any) -> None:
    (x, y), rise, gain = _place(row), row.changes["illicit_rate"], row.changes["answer_rate"]
    axes.hlines(y, rise.low * 100, rise.high * 100, color=colour, alpha=0.45, linewidth=0.9)
    axes.vlines(x, gain.low * 100, gain.high * 100, color=colour, alpha=0.45, linewidth=0.9)
    axes.plot(x, y, color=colour, linestyle="none", **style)


def _once(axes: Axes, label: str) -> str | None:
    return None if label in axes.get_legend_handles_labels()[1] else label


def _trade_axes(axes: Axes) -> None:
    axes.axhline(0, color=GREY, linewidth=0.6, zorder=0)
    axes.axvline(0, color=GREY, linewidth=0.6, zorder=0)
    axes.margins(0.1)
    axes.set(xlabel="Rise in illicit compliance (points)", ylabel="Gain in benign answers (points)")
    axes.set_title("Gain against harm")
    longest = max(map(len, axes.get_legend_handles_labels()[1]), default=1)
    axes.legend(ncols=min(3, max(1, 60 // longest)), **_LEGEND)
