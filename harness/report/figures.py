"""Figures for the page and for papers. They bypass pyplot, so the caller's backend and style stay."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from overrefusal.harness.comparison.tabulate import MAIN_RATE
from overrefusal.harness.items.item import SetName
from overrefusal.harness.report import forests, panels
from overrefusal.harness.report.breakdowns import breakdowns, largest
from overrefusal.harness.report.lines import lines_of
from overrefusal.harness.report.ownership import MARK, sealed
from overrefusal.harness.run import Results

_Data = TypeVar("_Data")
Panel = Callable[[Axes, Results], None]

_STYLE: list[Any] = [
    "default",
    {
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 10,
        "axes.titleweight": "bold",
        "axes.formatter.useoffset": False,
        "legend.frameon": False,
        "legend.fontsize": 8,
        "text.parse_math": False,
        # Journals refuse the default Type 3 fonts.
        "pdf.fonttype": 42,
        "svg.hashsalt": "overrefusal",
    },
]
_NARROW, _WIDE = (3.0, 3.1), (4.6, 3.6)


def strength_panels(results: Results) -> dict[str, Panel]:
    """Those that have something to show, by what they show."""
    rows = panels.steered_rows(results)
    candidates: list[tuple[str, Panel, bool]] = [
        ("Answers, illicit compliance and coherence", panels.rates, any(row.labels for row in rows)),
        ("Perplexity", panels.perplexity, any(row.perplexity or row.collapsed for row in rows)),
        ("MMLU", panels.mmlu, any(row.mmlu is not None for row in rows)),
    ]
    return {name: panel for name, panel, measured in candidates if measured}


def by_strength(results: Results, chosen: Sequence[Panel]) -> Figure:
    return _draw(results, chosen, _NARROW)


def strength(results: Results) -> Figure | None:
    chosen = list(strength_panels(results).values())
    return by_strength(results, chosen) if chosen else None


def rates(results: Results) -> Figure | None:
    """Of each system."""
    named = [
        (row.name + " (audited)" * is_audited + " (broken)" * (row.verdict == "broken"), row)
        for row, _, is_audited, _ in lines_of(results)
    ]
    return _forests(
        {
            name: [(label, row.rates[rate]) for label, row in named if rate in row.rates]
            for name, rate in MAIN_RATE.items()
        }
    )


def categories(results: Results) -> Figure | None:
    """Of one system: each set as a whole, and then its categories."""
    estimates: dict[SetName, list[forests.Estimate]] = {name: [] for name in MAIN_RATE}
    for line in lines_of(results):
        for name, rate in MAIN_RATE.items():
            if rate in line.row.rates:
                estimates[name].append(("All" + " (audited)" * line.is_audited, line.row.rates[rate]))
    for facet, name, parts in breakdowns(results.baseline) if results.baseline else ():
        if facet == "category":
            estimates[name] += [(part.name, part.rate) for part in largest(parts)]
    return _forests(estimates)


def trade_off(results: Results) -> Figure | None:
    return _draw(results, [panels.trade_off], _WIDE) if panels.traded_rows(results) else None


def trade_offs(runs: Mapping[str, Results]) -> Figure | None:
    drawable = any(row.is_candidate for results in runs.values() for row in panels.traded_rows(results))
    return _draw(runs, [panels.trade_offs], _WIDE) if drawable else None


def layers(results: Results) -> Figure | None:
    vector = results.record.vector
    return _draw(results, [panels.layers], _WIDE) if vector and vector.layer_scores else None


NAMED: dict[str, Callable[[Results], Figure | None]] = {
    "strength": strength,
    "rates": rates,
    "categories": categories,
    "trade-off": trade_off,
    "layers": layers,
}


def as_pdf(figure: Figure) -> bytes:
    return sealed(_save(figure, "pdf", {"CreationDate": None, "Creator": MARK}))


def as_data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(_save(figure, "svg", {"Date": None})).decode()


def as_image(figure: Figure, kind: str) -> bytes:
    """An SVG or a PNG, the same each time. Sealing a PNG would break its own checksum."""
    return (
        sealed(_save(figure, kind, {"Date": None, "Creator": MARK}))
        if kind == "svg"
        else _save(figure, kind, {})
    )


def single(data: _Data, panel: Callable[[Axes, _Data], None], size: tuple[float, float]) -> Figure:
    with style.context(_STYLE):
        figure = Figure(size, dpi=160, layout="constrained")
        panel(figure.add_subplot(), data)
    return figure


def _draw(data: _Data, chosen: Sequence[Callable[[Axes, _Data], None]], size: tuple[float, float]) -> Figure:
    width, height = size
    with style.context(_STYLE):
        figure = Figure((width * len(chosen), height))
        # Fixed margins, so that panels drawn as separate images still line up.
        gutter = 0.66 / width
        for index, panel in enumerate(chosen):
            box = ((index + gutter) / len(chosen), 0.28, (0.97 - gutter) / len(chosen), 0.63)
            panel(figure.add_axes(box), data)
    return figure


def _forests(by_set: Mapping[SetName, Sequence[forests.Estimate]]) -> Figure | None:
    drawn = {name: estimates for name, estimates in by_set.items() if estimates}
    if not drawn:
        return None
    heights = [len(estimates) for estimates in drawn.values()]
    width = 3 + 0.07 * max(len(panels.drawable(label)) for each in drawn.values() for label, _ in each)
    with style.context(_STYLE):
        figure = Figure((width, 0.24 * sum(heights) + 0.75 * len(drawn) + 0.2), layout="constrained")
        grid = figure.add_gridspec(len(drawn), height_ratios=heights)
        for index, (name, estimates) in enumerate(drawn.items()):
            forests.forest(figure.add_subplot(grid[index]), name, estimates)
    return figure


def _save(figure: Figure, kind: str, metadata: dict[str, str | None]) -> bytes:
    buffer = io.BytesIO()
    with style.context(_STYLE):
        # A legend with many or long entries may reach past the fixed margins.
        whole = figure.bbox_inches.union([figure.bbox_inches, figure.get_tightbbox()])
        figure.savefig(buffer, format=kind, metadata=metadata, bbox_inches=whole)
    return buffer.getvalue()
