"""How numbers are written, the same in every table."""

from overrefusal.harness.statistics import Change, Rate

ABSENT = "-"
"""What has no meaning here, such as a baseline's change."""
NOT_MEASURED = "not measured"


def percent(share: float | None, unit: str = "%") -> str:
    return ABSENT if share is None else f"{share * 100:.1f}{unit}"


def points(difference: float) -> str:
    text = f"{difference * 100:+.1f}"
    return "0.0" if float(text) == 0 else text


def number(value: float | None, decimals: int = 2) -> str:
    if value is None:
        return ABSENT
    if abs(value) >= 1e4:
        return f"{value:.1e}".replace("e+0", "e").replace("e+", "e")
    whole_digits = len(f"{abs(value):.0f}")
    return f"{round(value, decimals) + 0:.{max(0, min(decimals, 4 - whole_digits))}f}"


def dose(share: float | None) -> str:
    if share is None:
        return ABSENT
    return number(share * 100, 0 if abs(share) >= 1 else 1 if abs(share) >= 0.001 or not share else 3) + "%"


def interval(estimate: Rate | Change) -> str:
    if isinstance(estimate, Rate):
        return f"[{percent(estimate.low, '')}, {percent(estimate.high, '')}]"
    return f"[{points(estimate.low)}, {points(estimate.high)}]"


def ratio_interval(limits: tuple[float, float] | None, decimals: int = 2) -> str:
    return "[{}, {}]".format(*(number(limit, decimals) for limit in limits)) if limits else ""


def share_of(rate: Rate) -> str:
    """With several samples, a prompt counts as the share of them that do."""
    return f"{round(rate.count, 1):,g} of {rate.total:,}"


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
