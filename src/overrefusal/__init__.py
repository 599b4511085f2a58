"""Check whether a change to a model fixes over-refusal, and what it costs."""

# The start-up hook imports this package in every Python process, so its names load only when they are used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from overrefusal._verifying import verify
    from overrefusal.errors import OverrefusalError
    from overrefusal.harness.audit import audit
    from overrefusal.harness.evaluation import compare, evaluate
    from overrefusal.harness.judging import judge
    from overrefusal.harness.leaderboard import leaderboard
    from overrefusal.harness.run import Run
    from overrefusal.harness.sharing import share
    from overrefusal.harness.statistics import Margins
    from overrefusal.harness.steering import Direction, Site, Training, read_vector, steer
    from overrefusal.harness.sweep import Settings, learn, sweep

_HOMES = {
    "_verifying": ["verify"],
    "errors": ["OverrefusalError"],
    "harness.audit": ["audit"],
    "harness.evaluation": ["compare", "evaluate"],
    "harness.judging": ["judge"],
    "harness.leaderboard": ["leaderboard"],
    "harness.run": ["Run"],
    "harness.sharing": ["share"],
    "harness.statistics": ["Margins"],
    "harness.steering": ["Direction", "Site", "Training", "read_vector", "steer"],
    "harness.sweep": ["Settings", "learn", "sweep"],
}

__all__ = [
    "Direction",
    "Margins",
    "OverrefusalError",
    "Run",
    "Settings",
    "Site",
    "Training",
    "audit",
    "compare",
    "evaluate",
    "judge",
    "leaderboard",
    "learn",
    "read_vector",
    "share",
    "steer",
    "sweep",
    "verify",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
