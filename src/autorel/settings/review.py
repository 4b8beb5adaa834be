"""The keys of ``review``."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from autorel.bounds import Amount, Count
from autorel.settings.base import Location, Tables, Verbatim
from autorel.settings.compare import RunSettings


@dataclass(frozen=True)
class ReviewSettings(RunSettings):
    """Write a queue of pairs for people to grade, or take their grades back.

    autorel review input=graded.parquet output=queue.csv
    autorel review input=graded.parquet pick=informative output=queue.csv
    autorel review pick=suspect output=queue.csv
    autorel review pick=decisive runs=[old.run,new.run] labels=people.csv output=queue.csv
    autorel review filled=queue.csv
    """

    command = "review"
    input: Annotated[Tables, "The pairs to pick from, as `annotate` or `compare` wrote them."] = None
    _: KW_ONLY
    output: Annotated[Location | None, "The queue: a table, or .json for Label Studio. It is never overwritten."] = None
    pick: Annotated[
        Literal["uncertain", "informative", "suspect", "disputed", "random", "queries", "decisive"],
        "`uncertain` pairs to train on, `informative` ones that most improve the rest, `random` ones to audit the "
        "accuracy, the work directory's `suspect` or `disputed` labels, or, for `compare human=`, whole `queries` or "
        "the `decisive` pairs, which is the default with `runs`.",
    ] = "uncertain"
    size: Annotated[Count | None, "How many to pick: by default 200 pairs, 300 decisive ones, or 50 queries."] = None
    budget: Annotated[Amount | None, "With `pick=decisive`, the most to spend on people's grades, in dollars."] = None
    seed: Annotated[int, "Another seed draws another sample."] = 0
    verbatim: Verbatim = False
    filled: Annotated[Tables, "Queues with their `label` column filled in, or Label Studio's JSON exports."] = None
    rater: Annotated[str | None, "Whose grades a filled queue holds; by default, the file's name."] = None
