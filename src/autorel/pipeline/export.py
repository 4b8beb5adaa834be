"""``export``: labels in other tools' formats, and as training sets."""

from collections.abc import Sequence

import pyarrow as pa

from autorel.console import say
from autorel.errors import AutorelError, suggest
from autorel.exports import training_sets
from autorel.exports.rows import ExportRows
from autorel.pipeline.command import Result, command
from autorel.pipeline.inputs import check_output, files_of, grading_of, order_of, refuse_idle_keys, sources_of
from autorel.pipeline.project import Project
from autorel.qrels.catalogue import Catalogue
from autorel.qrels.inputs import PRODUCT, QUERY, InputTable
from autorel.qrels.ratings import model_ratings
from autorel.qrels.runs import Run
from autorel.settings.export import ExportSettings
from autorel.tables.files import File
from autorel.tables.formats import opensearch, quepid, trec
from autorel.tables.writing import creating, output_format, write_table

KEYS = {
    "qrels": ("gains",),
    "quepid": ("gains", "expected", "queries"),
    "opensearch": ("gains", "expected", "queries", "name", "nested_limit"),
    "elasticsearch": ("gains", "queries", "index", "field", "k", "check_index"),
    "pairs": ("gains", "expected", "queries", "products"),
    "triplets": ("queries", "products", "relevant", "negatives", "runs", "score", "rank"),
    "lightgbm": ("gains", "queries", "products", "features"),
    "xgboost": ("gains", "queries", "products", "features"),
}
"""The keys that apply only to some formats, by format."""
TABLE_KINDS = {"qrels": "tsv", "quepid": "csv", "opensearch": "json", "elasticsearch": "json"}
"""The table extension that each judgement list's name may have."""


@command(ExportSettings)
def export(settings: ExportSettings) -> Result:
    """Write labels in another tool's format, or as a ranker's training set.

    Returns
    -------
    Result
        The number of ``pairs`` and ``queries`` exported, and the ``files`` written.

    Examples
    --------
    >>> autorel.export(graded, format="qrels", output="labels.qrels")
    """
    project, format = Project(settings), _format(settings)
    settings.require("input", "graded.parquet")
    outputs, inputs = _outputs(settings, format), files_of(settings, "input", "runs", "queries", "products")
    for output in outputs:
        check_output(output, inputs)
    sources, runs, queries, products = (sources_of(project, key) for key in ("input", "runs", "queries", "products"))
    refuse_idle_keys(project, [*sources, *runs, *queries, *products])
    ratings = [model_ratings(source, project.state.ignore, settings.sets("columns.label")) for source in sources]
    grading, gains = grading_of(project, ratings), settings.gains
    # Quepid and OpenSearch identify a query by its text, which two ids can share.
    catalogue = Catalogue([*sources, *runs], queries, products, queries_by_text=format in ("quepid", "opensearch"))
    graded = ExportRows(ratings, catalogue, grading, gains, settings.min_confidence, settings.expected)

    contents = _contents(settings, format, graded, runs)
    whole, in_parts = File.at(outputs[0]), len(contents) > len(outputs)
    if in_parts:
        for output in (outputs := _parts(whole, len(contents))):
            check_output(output, inputs)
    for output, content in zip(outputs, contents, strict=True):
        if isinstance(content, pa.Table):
            write_table(content, output)
        else:
            with creating(output) as stream:
                stream.write(content)
    if in_parts:
        if whole.system.isfile(whole.path):  # An older export's file.
            whole.system.rm_file(whole.path)
        say(f"The ratings fill {len(outputs)} OpenSearch lists. Import each, and give an experiment all their ids.")
    if format not in ("pairs", "triplets") and (gains or not grading.scale.numbers):
        written = ", ".join(f"{name} = {n:g}" for name, n in zip(grading.scale.names, graded.numbers, strict=True))
        say(f"Grades are written as numbers: {written}.")
    figures = {"pairs": len(graded), "queries": len(graded.groups), "files": outputs}
    pairs = f"{len(graded):,} pairs of {len(graded.groups):,} queries"
    rows = f"{len(contents[0]):,} triplets" if format == "triplets" else pairs
    return Result(figures, f"Wrote {rows} to {' and '.join(outputs)}")


def _format(settings: ExportSettings) -> str:
    format = str(settings.require("format", "qrels"))
    if format not in KEYS:
        raise AutorelError(f"There is no format={format}.{suggest(format, KEYS)} The choices are {', '.join(KEYS)}.")
    if settings.expected and "expected" not in KEYS[format]:
        raise AutorelError(f"format={format} cannot hold expected gains. Choose quepid, opensearch or pairs.")
    settings.refuse({key for keys in KEYS.values() for key in keys} - set(KEYS[format]), f"with format={format}")
    if settings.features:
        settings.refuse(["queries", "products"], "with features=")
    if settings.runs is None:
        settings.refuse(["score", "rank"], "without runs=")
    if format == "elasticsearch":
        settings.require("index", "products")
    return format


def _outputs(settings: ExportSettings, format: str) -> list[str]:
    """The output, whose extension must suit the format, and for LightGBM's text the file of group sizes."""
    file = File.at(output := settings.require("output", "labels.qrels"))
    if format in ("pairs", "triplets"):
        output_format(output)
    elif format in TABLE_KINDS and file.format not in (None, TABLE_KINDS[format]):
        ending = "qrels" if format == "qrels" else TABLE_KINDS[format]
        raise AutorelError(f"output={output}: format={format} is not {file.format}. End the name in .{ending}.")
    elif format not in TABLE_KINDS and file.format is None:
        if file.gzipped:
            raise AutorelError(f"output={output}: {format} cannot read gzip. Leave out the .gz.")
        if format == "lightgbm":
            return [output, f"{output.removesuffix(file.options)}.query{file.options}"]
    return [output]


def _parts(file: File, count: int) -> list[str]:
    """``shop.1-of-2.json`` and so on. No part is called ``shop.json``, which a script would take for the whole."""
    cut = len(file.name) - len(file.options) - len(".gz") * file.gzipped - len(file.plain_name.suffix)
    return [f"{file.name[:cut]}.{part}-of-{count}{file.name[cut:]}" for part in range(1, count + 1)]


def _contents(
    settings: ExportSettings, format: str, graded: ExportRows, runs: Sequence[InputTable]
) -> list[bytes | pa.Table]:
    """What goes into each output. All of it is made before any is written, so an error leaves no file."""
    output = File.at(str(settings.output))
    match format:
        case "qrels":
            ids = graded.ids(QUERY, format), graded.ids(PRODUCT, format)
            return [trec.write_qrels(*ids, graded.whole_ratings(format, -127, 127))]
        case "quepid":
            return [quepid.write_ratings(graded.texts(QUERY), graded.ids(PRODUCT, format), graded.ratings.tolist())]
        case "opensearch":
            name = settings.name or output.plain_name.stem[: opensearch.MAX_LIST_NAME]
            queries = graded.by_query(format, graded.ratings.tolist())
            return [*opensearch.write_lists(queries, name, settings.nested_limit)]
        case "elasticsearch":
            queries = graded.by_query(format, graded.whole_ratings(format, 0, 127))
            field = settings.require("field", "title")
            return [opensearch.write_rank_eval(queries, str(settings.index), field, settings.k, settings.check_index)]
        case "pairs":
            return [training_sets.pairs(graded)]
        case "triplets":
            order = order_of(settings, runs)
            ranked = [Run.read(source.file.name, source, graded.catalogue, order, len(source)) for source in runs]
            return [training_sets.triplets(graded, settings.negatives, ranked)]
    table, features = training_sets.groups(graded, format, settings.features or [])
    if output.format:
        return [table]
    sizes = [training_sets.group_sizes(graded)] if format == "lightgbm" else []
    return [training_sets.libsvm(table, features, format), *sizes]
