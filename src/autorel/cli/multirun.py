"""``--multirun``: every combination of the swept values, each as a trial in a folder of its own."""

import re
import shlex
from collections.abc import Mapping
from itertools import product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from autorel.cli.commands import COMMANDS, parse_keys, run_command
from autorel.console import format_table
from autorel.errors import AutorelError
from autorel.pipeline.presets import experiment_keys
from autorel.pipeline.project import Project
from autorel.routing.target import Target
from autorel.settings.base import within
from autorel.settings.project import CascadeSettings
from autorel.settings.values import as_typed, names_a_file, split_items


def multirun(command: str, given: Mapping[str, str]) -> None:
    if command not in (able := [name for name, settings in COMMANDS.items() if hasattr(settings, "trial")]):
        raise AutorelError(f"--multirun works with {', '.join(able)}.")
    choices = {key: _choices(key, typed) for key, typed in given.items()}
    if key := next((key for key, values in choices.items() if not values), None):
        raise AutorelError(f"{key}={given[key]} has no values to sweep.")
    swept = [key for key, values in choices.items() if len(values) > 1]
    combinations = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    # Trials that all meet one accuracy target differ in cost; any others differ in accuracy.
    comparable = command != "train" and "fixed" not in given.get("thresholds", "")
    comparable &= not any(key.startswith(("stage", "target", "seed", "experiment", "data")) for key in swept)
    target = _accuracy_target(combinations[0]) if comparable else None
    by_cost, shared_risk = target is not None, {}
    if target and target.risk:  # Taking the cheapest of several guaranteed cascades adds up their risks.
        shared_risk = {"target.confidence": f"{1 - target.risk / len(combinations):.6g}"}
    trials, failures = [], []
    for number, trial in enumerate((each | shared_risk for each in combinations), 1):
        print(f"\nTrial {number} of {len(combinations)}: {' '.join(f'{key}={trial[key]}' for key in swept)}")
        try:
            trials.append((run_command(command, trial | {"trial": "true"}), trial))
        except AutorelError as error:
            print(f"Failed: {error}")
            failures.append(trial)
            cause = error
    if not trials:
        raise AutorelError(f"Every trial failed. The last error: {cause}")

    trials.sort(key=lambda each: (each[0].get("cost", 0) if by_cost else 0, -each[0].get("accuracy", 0)))
    figures = list(trials[0][0])
    rows = [[*(trial[key] for key in swept), *(result.get(name, "") for name in figures)] for result, trial in trials]
    rows += [[*(trial[key] for key in swept), "failed"] for trial in failures]
    split = "validation" if command == "train" else "calibration"
    print(f"\nRanked by {'cost' if by_cost else 'accuracy'} on {split} rows:\n{format_table([*swept, *figures], rows)}")
    words = [f"{key}={value}" for key, value in trials[0][1].items()]
    print(f"To adopt the first: {shlex.join(['autorel', command, *words])}")


def _accuracy_target(trial: Mapping[str, str]) -> Target | None:
    """The trial's target, whether given or remembered. None for a target on cost, and for fixed thresholds."""
    typed = {key: trial[key] for key in trial if within(key, ("workdir", "experiment", "target", "thresholds"))}
    keys = parse_keys("cascade", typed)
    state = Project(CascadeSettings.from_keys(keys, experiment_keys(keys))).state
    return None if state.target.cost or state.has_fixed_thresholds else state.target


def _choices(key: str, typed: str) -> list[str]:
    """The values of ``a,b``, of ``[a,b],[c]``, or of one of Hydra's functions, such as ``range(1,4)``."""
    if names_a_file(typed):
        return [typed]
    if typed.startswith("[") and typed.endswith("]"):
        return [f"[{part}]" for part in typed[1:-1].split("],[")]
    if not re.fullmatch(r"(range|choice|sort|shuffle|interval)\(.*\)", typed):
        return [as_typed(item) if item != "null" else item for item in split_items(typed)] if "," in typed else [typed]
    try:
        return list(OverridesParser.create().parse_override(f"{key}={typed}").sweep_string_iterator())
    except (HydraException, RecursionError, ValueError) as error:
        raise AutorelError(f"Cannot sweep {key}={typed}. List values, as in 1,2,3 or range(1,4).") from error
