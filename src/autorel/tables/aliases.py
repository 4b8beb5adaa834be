"""The names that other tools give to autorel's columns."""

import re
from collections.abc import Sequence

import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.columns import Needs, content_of, has_columns
from autorel.tables.text import as_text, fold

# Patterns for folded names. Mechanical Turk writes "Input." before a task's columns, and "Answer." before a worker's.
ALIASES = {
    "query_id": r"(input\.)?(qid|query[-_ ]?id)",
    "query": r"(input\.)?query([-_ ]?text)?",
    "product_id": r"(input\.)?((doc|document|corpus|product)[-_ ]?id|docno)",
    "title": r"(input\.)?(title|product[-_ ]?(title|name))",
    "label": r"rating|relevance|judge?ment|esci_label|answer\..+|.+\.responses",
    "rater": r"annotator|workerid",
    "rank": r"doc position|position",
}


def aliases_in(header: Sequence[object], needs: Needs) -> dict[str, list[str]]:
    """For each usual name in ``needs`` that the header lacks, the header's aliases for it.

    A column has no aliases if the header has the name that the user gave for it.
    """
    names = {as_text(name): fold(as_text(name)) for name in header}
    present, patterns = set(names.values()), dict(ALIASES)
    # '_id', 'text' and 'score' are too vague to be aliases in every file.
    content = content_of(needs)
    patterns["query_id" if content == "queries" else "product_id"] += "|_id"
    if content == "queries":
        patterns["query"] += "|text"
    if content == "products" and not any(re.fullmatch(patterns["title"], name) for name in present):
        patterns["title"] = "text"
    if "corpus-id" in present:
        patterns["label"] += "|score"
    if "grade" in present:
        del patterns["label"]  # Beside autorel's own column, 'rating' is more likely a product's stars.
    found = {}
    for need in needs:
        met = {key for name, key in need.items() if fold(name) in present}  # The settings whose column is there.
        for usual, key in need.items():
            if key and key not in met and usual in patterns:
                found[usual] = [name for name, folded in names.items() if re.fullmatch(patterns[usual], folded)]
    return {usual: aliases for usual, aliases in found.items() if aliases}


def may_be_one_of(name: str, wanted: Sequence[str]) -> bool:
    """Whether a column has one of these names, or an alias of one."""
    name = fold(name)
    return any(name == fold(each) or (each in ALIASES and re.fullmatch(ALIASES[each], name)) for each in wanted)


def could_meet(header: Sequence[object], needs: Needs) -> bool:
    """Whether a header has the needed columns, under their own names or aliases."""
    return has_columns(header, needs) or has_columns([*header, *aliases_in(header, needs)], needs)


def with_usual_names(table: pa.Table, needs: Needs, source: str) -> pa.Table:
    """Add each aliased column again under its usual name. The file's own columns stay, for outputs and keys."""
    for usual, aliases in aliases_in(table.column_names, needs).items():
        if len(aliases) > 1:
            key = next(need[usual] for need in needs if usual in need)
            fix = f"Rename the right one to {usual!r}" if usual == "rater" else f"Choose one with {key}=NAME"
            raise AutorelError(f"{source}: both {aliases[0]!r} and {aliases[1]!r} could be the {usual}. {fix}.")
        table = table.append_column(usual, table.column(table.column_names.index(aliases[0])))
    return table
