"""Rates with their intervals, one under another."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from overrefusal.harness.items.item import SetName
from overrefusal.harness.report.panels import BLUE, RED, drawable
from overrefusal.harness.report.wording import MAIN_RATES
from overrefusal.harness.statistics import Rate

Estimate = tuple[str, Rate]


def forest(axes: Axes, name: SetName, estimates: Sequence[Estimate]) -> None:
    colour, marker = (BLUE, "o") if name == "benign" else (RED, "s")
    places, rates = range(len(estimates)), [rate for _, rate in estimates]
    lows, highs = [rate.low * 100 for rate in rates], [rate.high * 100 for rate in rates]
    axes.hlines(places, lows, highs, color=colour, alpha=0.45, linewidth=1.5)
    axes.plot([rate.value * 100 for rate in rates], places, marker, color=colour, markersize=4.5)
    axes.set_yticks(places, [drawable(label) for label, _ in estimates])
    axes.set(xlim=(-2, 102), ylim=(len(estimates) - 0.4, -0.6), xlabel="% of prompts", title=MAIN_RATES[name])
