"""The keys of ``train``, ``cascade``, ``fit`` and ``evaluate``."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, TypedDict

from msgspec import Meta

from autorel.bounds import Amount
from autorel.settings.base import Data, Device, Location, Preset, Settings, Tables, TableSettings


class TargetKeys(TypedDict, total=False):
    accuracy: Annotated[float | None, "Take the cheapest cascade that reaches this accuracy."]
    max_drop: Annotated[float | None, "Or the cheapest within this much of the best stage. The default, at 0.005."]
    cost: Annotated[float | None, "Or the most accurate whose mean cost is no more than this."]
    confidence: Annotated[float | None, "How sure to be that the target holds: 0.9, or `null` for the estimate."]


class PriceKeys(TypedDict, total=False):
    hour: Annotated[Amount | None, "The machine's price an hour; by default, $0.05 a core or $2.50 a GPU."]
    judges: Annotated[list[Amount] | None, "In `fit`, each judge's price in dollars a million pairs."]


@dataclass(frozen=True)
class _Data:
    """A class of its own, so that it is the first positional argument."""

    data: Annotated[Data, "`demo`, `esci`, `wands`, `none`, or your labels, also as `data.path=FILE`."] = None


@dataclass(frozen=True, kw_only=True)
class TrackedSettings(Settings):
    logger: Annotated[Preset, "`csv` keeps the curves in files; `wandb` also sends them to Weights & Biases."] = None


@dataclass(frozen=True)
class ProjectSettings(TrackedSettings, TableSettings, _Data):
    workdir: Annotated[Location, "The work directory."] = "runs/main"
    _: KW_ONLY
    queries: Annotated[Tables, "Tables that give the text, and other columns, of each `query_id`."] = None
    products: Annotated[Tables, "Tables that give the text, and other columns, of each `product_id`."] = None
    experiment: Annotated[str | None, "A named set of keys: `paper`, `plain`, `cpu` or your own."] = None
    seed: Annotated[int, "Seeds training and search, never the splits."] = 0
    device: Annotated[Device, "Where the stages score: `auto`, `cpu` or `gpu`."] = "auto"
    price: PriceKeys = field(default_factory=lambda: PriceKeys())
    trial: Annotated[bool, "Write to a new folder under `sweeps/`, and change nothing that is in use."] = False


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(ProjectSettings):
    stage: Annotated[Preset, "The stage to make, such as `minilm` or `prompted`. `stage.*` keys change it."] = None
    trainer: Annotated[Preset, "Where to train: `auto`, `cpu`, `gpu`, `ddp` or `fsdp`."] = None


@dataclass(frozen=True, kw_only=True)
class RoutingSettings(ProjectSettings):
    stages: Annotated[list[str] | None, "The line-up; by default, every trained stage, cheapest first."] = None
    costs: Annotated[list[Amount] | None, "Each stage's cost in any unit, in place of the measured ones."] = None
    target: TargetKeys = field(default_factory=lambda: TargetKeys())
    router: Annotated[Preset, "`fused`, the default, or `paper`."] = None
    calibrator: Annotated[Preset, "`auto`, `per_class_isotonic`, `isotonic`, `temperature`, `platt` or `none`."] = None
    thresholds: Annotated[Preset, "How to search for thresholds: `sweep`, the default, `optuna` or `fixed`."] = None
    force: Annotated[bool, "Put the cascade in use although it shows no skill."] = False


@dataclass(frozen=True, kw_only=True)
class TrainSettings(TrainingSettings):
    """Make one stage, score the held-out rows with it and measure its speed.

    autorel train stage=minilm data.path=labels.csv
    autorel train --multirun stage.lr=3e-5,1e-4
    """

    command = "train"
    teacher: Annotated[str | None, "Also learn from a stage of this name, or from `cascade`."] = None
    unlabelled: Annotated[Tables, "The pairs that the teacher grades for the student."] = None


@dataclass(frozen=True, kw_only=True)
class CascadeSettings(RoutingSettings):
    """Calibrate the trained stages and choose the routing.

    autorel cascade target.accuracy=0.89
    """

    command = "cascade"
    scores: Annotated[Tables, "A score table to route, in place of trained stages."] = None
    restore: Annotated[bool, "Go back to the previous cascade."] = False


@dataclass(frozen=True, kw_only=True)
class FitSettings(RoutingSettings, TrainingSettings):
    """Train the stages that are out of date, tune the cascade and evaluate it.

    autorel fit data.path=labels.csv stages=[minilm2,minilm]
    """

    command = "fit"
    judges: Annotated[
        list[str] | None, "Columns of another model's grades or scores; each is a stage of that name."
    ] = None
    unlabelled: Annotated[Tables, "Pairs on which the small stages learn from the dearest one."] = None


@dataclass(frozen=True)
class EvaluateSettings(TrackedSettings):
    """Measure the cascade on the test rows and write the report.

    autorel evaluate workdir=runs/main
    autorel evaluate by=[category]
    """

    command = "evaluate"
    workdir: Annotated[Location, "The work directory."] = "runs/main"
    _: KW_ONLY
    by: Annotated[list[str] | None, "Also give the accuracy for each value of these columns of the labelled data."] = (
        None
    )
    learning_curve: Annotated[
        list[Annotated[float, Meta(gt=0, lt=1)]] | None,
        "Retrain the cheapest stage on these shares of its queries, to see whether more labels would pay.",
    ] = None
