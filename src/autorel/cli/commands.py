"""The commands, their help texts, and calling one with ``key=value`` arguments."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import autorel
from autorel.errors import AutorelError
from autorel.settings.annotate import AnnotateSettings
from autorel.settings.base import Settings, Tables
from autorel.settings.compare import CompareSettings
from autorel.settings.export import ExportSettings
from autorel.settings.project import CascadeSettings, EvaluateSettings, FitSettings, TrainSettings
from autorel.settings.review import ReviewSettings
from autorel.settings.search import SearchSettings
from autorel.settings.serve import ServeSettings
from autorel.settings.values import as_typed, parse_value

if TYPE_CHECKING:
    from autorel.pipeline.command import Result

COMMANDS: dict[str, type[Settings]] = {
    "fit": FitSettings,
    "train": TrainSettings,
    "cascade": CascadeSettings,
    "evaluate": EvaluateSettings,
    "annotate": AnnotateSettings,
    "search": SearchSettings,
    "serve": ServeSettings,
    "compare": CompareSettings,
    "review": ReviewSettings,
    "export": ExportSettings,
}
OVERVIEW = """\
autorel: search relevance labels from a calibrated cascade of fine-tuned classifiers

  autorel fit data.path=labels.csv
  autorel annotate input=pairs.csv output=graded.parquet

{commands}

Commands take key=value arguments. autorel COMMAND --help lists the keys, and docs/keys.md has those of each stage."""


def run_command(command: str, typed: Mapping[str, str]) -> "Result":
    """Call a command's function, and print its summary."""
    if command == "search" and typed.get("output", "null") == "null":  # Only Python can keep a run without a file.
        raise AutorelError("search needs output=, as in output=run.parquet.")
    result = getattr(autorel, command)(**parse_keys(command, typed))
    print(result)
    return result


def parse_keys(command: str, typed: Mapping[str, str]) -> dict[str, Any]:
    texts = {name for name, key in COMMANDS[command].known_keys().items() if key.is_text}
    return {key: parse_value(key, text, key not in texts) for key, text in typed.items()}


def overview() -> str:
    summaries = {name: str(settings.__doc__).partition(".")[0] for name, settings in COMMANDS.items()}
    return OVERVIEW.format(commands="\n".join(f"  {name:10} {summary}." for name, summary in summaries.items()))


def help_text(command: str) -> str:
    settings = COMMANDS[command]
    lines = [str(inspect.getdoc(settings)).replace("\nautorel", "\n  autorel"), ""]
    for name, key in settings.known_keys().items():
        default = "FILES" if key.kind is Tables else "" if key.default is None else as_typed(key.default)
        usage, meaning = f"  {name}={default}", key.meaning.replace("`", "")
        lines.append(textwrap.fill(meaning, 120, initial_indent=f"{usage:23} ", subsequent_indent=" " * 24))
    return "\n".join(lines)
