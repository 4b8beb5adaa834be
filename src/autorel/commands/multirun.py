"""``--multirun``: every combination of the swept values, each as a trial in a folder of its own."""

import shlex
from itertools import product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from autorel.commands.arguments import AS_TYPED, as_typed, names_a_file, parse_arguments, split_items
from autorel.commands.settings import PROJECT_COMMANDS, run_command
from autorel.console import say, show_table
from autorel.errors import AutorelError


def multirun(command: str, arguments: list[str]) -> None:
    if command not in PROJECT_COMMANDS:
        raise AutorelError(f"--multirun works with {', '.join(PROJECT_COMMANDS)}.")
    given = parse_arguments(arguments)
    choices = {key: _choices(key, typed) for key, typed in given.items()}
    swept = [key for key, values in choices.items() if len(values) > 1]
    trials, failures = [], []
    for number, values in enumerate(combinations := list(product(*choices.values())), 1):
        trial = dict(zip(choices, values, strict=True))
        words = [f"{key}={value}" for key, value in trial.items()]
        say(f"\nTrial {number} of {len(combinations)}: {' '.join(f'{key}={trial[key]}' for key in swept)}")
        try:
            trials.append((run_command(command, [*words, "trial=true"]), trial, words))
        except AutorelError as error:
            say(f"Failed: {error}")
            failures.append(trial)
    if not trials:
        raise AutorelError("Every trial failed.")

    # Trials that all meet an accuracy target differ in cost; any others differ in accuracy.
    by_cost = command != "train" and "target.cost" not in given and "fixed" not in given.get("thresholds", "")
    by_cost &= not any(key.startswith(("stage", "target", "seed", "experiment", "data")) for key in swept)
    trials.sort(key=lambda each: (each[0]["cost"] if by_cost else 0, -each[0].get("accuracy", 0)))
    figures = list(trials[0][0])
    judged = "validation" if command == "train" else "calibration"
    say(f"\nRanked by {'cost' if by_cost else 'accuracy'} on {judged} rows:")
    rows = [
        [*(trial[key] for key in swept), *(result.get(name, "") for name in figures)] for result, trial, _ in trials
    ]
    show_table([*swept, *figures], rows + [[*(trial[key] for key in swept), "failed"] for trial in failures])
    say(f"To adopt the first: {shlex.join(['autorel', command, *trials[0][2]])}")


def _choices(key: str, typed: str) -> list[str]:
    if key in AS_TYPED:
        if typed.startswith("["):
            return [f"[{part}]" for part in typed[1:-1].split("],[")] if typed.endswith("]") else [typed]
        return [typed] if "," not in typed or names_a_file(typed) else [as_typed(item) for item in split_items(typed)]
    try:
        override = OverridesParser.create().parse_override(f"{key}={typed}")
        return list(override.sweep_string_iterator()) if override.is_sweep_override() else [typed]
    except (HydraException, RecursionError, ValueError) as error:
        raise AutorelError(f"Cannot sweep {key}={typed}. List values, as in 1,2,3 or range(1,4).") from error
