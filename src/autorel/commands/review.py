"""``autorel review``: send pairs to people, and take their grades back."""

from collections.abc import Mapping, Sequence

from autorel.bounds import Count
from autorel.commands.arguments import as_typed
from autorel.commands.project import Project
from autorel.commands.settings import Settings, load_settings
from autorel.console import say
from autorel.data.files import File, find_files
from autorel.data.text import query_groups
from autorel.errors import AutorelError
from autorel.review.audit import about_cascade, findings
from autorel.review.filled import read_filled
from autorel.review.handout import config_of, require_new, write_queue
from autorel.review.picking import IDS, Picker
from autorel.review.queues import LABEL, Pick, Queue
from autorel.review.returned import grades_path, judged_pairs, take_back

PAIRS, QUERIES = 200, 50


def run(given: Mapping[str, str]) -> None:
    settings = load_settings("review", given)
    settings.refuse(["grades", "columns.label"], f"in review, which takes the cascade's grades in a column {LABEL!r}")
    if settings["filled"]:
        settings.refuse(["input", "output", "pick", "size", "seed", "columns"], "with filled=")
        _take_back(Project(settings))
    elif settings["input"]:
        settings.refuse(["ignore"], "without filled=")
        _send(Project(settings))
    else:
        raise AutorelError("review needs input=graded.parquet output=queue.csv to write a queue, or filled=queue.csv.")


def _send(project: Project) -> None:
    settings, home = project.settings, project.home
    output, pick = settings.required("output", "queue.csv"), settings.typed("pick", Pick)
    size = settings.typed("size", Count | None) or (QUERIES if pick == "queries" else PAIRS)
    require_new(output)
    files, cascade = find_files(settings["input"]), home.cascade()
    picker = Picker(pick, size, settings.typed("seed", int) % 2**32, cascade.scale, project.memory.columns)
    if pick == "uncertain":
        picker.judged = judged_pairs(home)
    elif pick == "queries":
        picker.trained = home.trained_queries(cascade)
    queue = Queue(about_cascade(home, pick), picker.choose(files, _encoding(settings, files)))
    for role in IDS:
        if (key := f"columns.{role}") in settings.given and role not in queue.rows.column_names:
            raise AutorelError(f"{key}={settings[key]} would have no effect, as the input has no such ids.")
    queue.save(home)
    write_queue(queue, output)

    queries = query_groups(queue.rows["query"].to_pylist()).max() + 1
    which = {
        "uncertain": "pairs, the least confident first,",
        "random": "random pairs",
        "queries": f"pairs of {queries:,} random queries that no stage trained on",
    }
    short = (queries if pick == "queries" else queue.rows["weight"].to_numpy().sum()) < size
    say(f"Wrote {len(queue.rows):,} {which[pick]} to {output}." + (" The input has no more." if short else ""))
    workdir = f" workdir={as_typed(settings['workdir'])}" if settings.sets("workdir") else ""
    if config := config_of(output):
        say(f"Import it into a Label Studio project whose labelling config is {config}, and export that as JSON.")
    else:
        say(f"People put one of {queue.scale} in the column {LABEL!r}.")
    say(f"Then: autorel review filled={'export.json' if config else as_typed(output)}{workdir}")


def _take_back(project: Project) -> None:
    home, files = project.home, find_files(project.settings["filled"])
    in_use = home.cascade().fingerprint if home.has_cascade() else None
    for filled in read_filled(files, home, project.memory.ignore, _encoding(project.settings, files)):
        for line in findings(take_back(home, filled), in_use):
            say(line)
        if filled.queue.about.pick == "queries":
            say(f"To correct a comparison with them, give compare human={as_typed(grades_path(home, filled.queue))}")


def _encoding(settings: Settings, files: Sequence[File]) -> str:
    """Not the one that is remembered: that is the labelled data's, and autorel wrote these files as UTF-8."""
    if all(file.format in ("parquet", "xlsx") for file in files):
        settings.refuse(["encoding"], "without a text file")
    return settings.typed("encoding", str)
