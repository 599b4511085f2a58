"""Makes the stock `lm_eval` command see `steered-hf` and our tasks, until it has plugin discovery.

`overrefusal.pth` runs this at every interpreter start, so it imports nothing that isn't loaded already.
Set OVERREFUSAL_NO_HOOK=1 to turn it off.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _register_model(_: "Any") -> None:
    # Only now: registering before `lm_eval.models` has run would hide all the built-in models.
    registry = sys.modules["lm_eval.api.registry"]
    models = registry.model_registry
    if not any(hasattr(owner, "load_plugins") for owner in (registry, models)) and "steered-hf" not in models:
        models.register("steered-hf", target="overrefusal.harness.steered_hf:SteeredHF")


def _register_tasks(manager: "Any") -> None:
    from pathlib import Path

    if hasattr(manager, "discover_plugin_task_paths"):
        return
    build, stock = manager.TaskIndex.build, Path(manager.__file__).resolve().parent
    ours = (Path(__file__).parent / "tasks").resolve()

    def build_with_ours(paths: "Any", **options: "Any") -> "Any":
        paths = list(paths)
        resolved = [Path(path).resolve() for path in paths]
        if stock in resolved and ours not in resolved:
            paths.insert(resolved.index(stock) + 1, ours)
        return build(paths, **options)

    manager.TaskIndex.build = staticmethod(build_with_ours)


def _report_mistakes(command: "Any") -> None:
    """Our errors end the command as its own bad options do. Callers in Python still get the exception."""
    import logging

    from overrefusal.errors import OverrefusalError

    execute = command.HarnessCLI.execute

    def execute_or_explain(self: "Any", arguments: "Any") -> None:
        # The command shows only its own messages, and ours say how a file was read.
        ours, theirs = logging.getLogger("overrefusal"), logging.getLogger("lm_eval")
        handlers, level = ours.handlers, ours.level
        ours.handlers = handlers or list(theirs.handlers)
        ours.setLevel(level or theirs.level)
        try:
            execute(self, arguments)
        except OverrefusalError as error:
            from overrefusal.harness.option_names import in_lm_eval_terms

            self._parser.exit(2, f"Error: {in_lm_eval_terms(str(error))}\n")
        finally:
            ours.handlers = handlers
            ours.setLevel(level)

    command.HarnessCLI.execute = execute_or_explain


_AFTER = {
    "lm_eval.models": _register_model,
    "lm_eval.tasks.manager": _register_tasks,
    "lm_eval._cli.harness": _report_mistakes,
}


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _AFTER:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_register(module: "Any") -> None:
                execute(module)
                _AFTER[name](module)

            spec.loader.exec_module = execute_then_register
        return spec


def install() -> None:
    if not os.environ.get("OVERREFUSAL_NO_HOOK") and not any(isinstance(f, _Finder) for f in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
