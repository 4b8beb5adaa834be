"""``autorel review``: send pairs to people, and take their grades back."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from autorel.bounds import Count
from autorel.commands.arguments import as_typed
from autorel.commands.project import Project
from autorel.commands.settings import Settings, load_settings
from autorel.console import say
from autorel.data.files import File, find_files
from autorel.data.grades import Scale
from autorel.data.text import as_text, query_groups
from autorel.data.writing import output_format
from autorel.errors import AutorelError
from autorel.review.audit import about_cascade, findings
from autorel.review.filled import read_filled
from autorel.review.handout import config_of, require_new, write_queue
from autorel.review.picking import IDS, Picker
from autorel.review.queues import LABEL, UNJUDGED, About, Pick, Queue
from autorel.review.returned import grades_path, judged_pairs, stated_splits, take_back

PAIRS, QUERIES = 200, 50


def run(given: Mapping[str, str]) -> None:
    settings = load_settings("review", given)
    settings.refuse(["columns.label"], f"in review, which takes people's grades in a column {LABEL!r}")
    if settings["filled"]:
        settings.refuse(["input", "output", "pick", "size", "seed", "columns", "grades", "verbatim"], "with filled=")
        _take_back(Project(settings))
    elif settings["input"]:
        settings.refuse(["ignore", "rater"], "without filled=")
        _send(Project(settings))
    else:
        raise AutorelError("review needs input=graded.parquet output=queue.csv to write a queue, or filled=queue.csv.")


def _send(project: Project) -> None:
    settings, home = project.settings, project.home
    output, pick = settings.required("output", "queue.csv"), settings.typed("pick", Pick)
    size = settings.typed("size", Count | None) or (QUERIES if pick == "queries" else PAIRS)
    require_new(output)
    guard = not settings.typed("verbatim", bool)
    if output_format(output) not in ("csv", "tsv"):
        settings.refuse(["verbatim"], "outside CSV and TSV files")
    files, about = find_files(settings["input"]), _about(project, pick)
    picker = Picker(pick, size, settings.typed("seed", int) % 2**32, Scale(tuple(about.grades)), project.memory.columns)
    picker.named = [role for role in vars(picker.columns) if f"columns.{role}" in settings.given]
    if pick == "uncertain":
        picker.judged, picker.splits = judged_pairs(home), stated_splits(home)
    elif pick == "queries":
        picker.trained = home.trained_queries(home.cascade())
    rows = picker.choose(files, _encoding(settings, files))
    queue = Queue(structs.replace(about, pick=UNJUDGED) if pick == "uncertain" and not picker.graded_ else about, rows)
    for role in IDS:
        if (key := f"columns.{role}") in settings.given and role not in queue.rows.column_names:
            raise AutorelError(f"{key}={settings[key]} would have no effect, as the input has no such ids.")
    queue.save(home)
    if guarded := write_queue(queue, output, guard):
        say(f"Guarded {guarded:,} cells that a spreadsheet would run. verbatim=true leaves them as they are.")

    queries = query_groups(queue.rows["query"].to_pylist()).max() + 1
    which = {
        "uncertain": "pairs of training queries, the least confident first,",
        UNJUDGED: "unjudged pairs",
        "random": "random pairs",
        "queries": f"pairs of {queries:,} random queries that no stage trained on",
    }
    short = (queries if pick == "queries" else queue.rows["weight"].to_numpy().sum()) < size
    say(
        f"Wrote {len(queue.rows):,} {which[queue.about.pick]} to {output}."
        + (" The input has no more." if short else "")
    )
    workdir = f" workdir={as_typed(settings['workdir'])}" if settings.sets("workdir") else ""
    if config := config_of(output):
        say(f"Import it into a Label Studio project whose labelling config is {config}, and export that as JSON.")
    else:
        say(f"People put one of {queue.scale} in the column {LABEL!r}.")
    say(f"Then: autorel review filled={'export.json' if config else as_typed(output)}{workdir}")


def _about(project: Project, pick: Pick) -> About:
    """Unjudged pairs can go to people before there is a cascade, if the grades are known."""
    if project.home.has_cascade() or pick != "uncertain":
        project.settings.refuse(["grades"], "in review, which takes the cascade's grades")
        return about_cascade(project.home, pick)
    if not project.scale:
        raise AutorelError(
            f"{project.home.root} has no cascade. Name another workdir=, or list the grades with grades=[…]."
        )
    return About(pick, list(project.scale.names), cascade="", goal=0.0, basis="")


def _take_back(project: Project) -> None:
    home, files = project.home, find_files(project.settings["filled"])
    in_use = home.cascade().fingerprint if home.has_cascade() else None
    encoding, rater = _encoding(project.settings, files), as_text(project.settings["rater"])
    for filled in read_filled(files, home, project.memory.ignore, encoding, rater):
        for line in findings(take_back(home, filled), in_use):
            say(line)
        if filled.queue.about.pick == "queries":
            say(f"To correct a comparison with them, give compare human={as_typed(grades_path(home, filled.queue))}")
        elif filled.queue.about.pick == UNJUDGED:
            say(f"To compare with them, add {as_typed(grades_path(home, filled.queue))} to compare's labels=.")


def _encoding(settings: Settings, files: Sequence[File]) -> str:
    """Not the one that is remembered: that is the labelled data's, and autorel wrote these files as UTF-8."""
    if all(file.format in ("parquet", "xlsx") for file in files):
        settings.refuse(["encoding"], "without a text file")
    return settings.typed("encoding", str)
