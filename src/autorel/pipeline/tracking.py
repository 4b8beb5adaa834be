"""``logger=wandb``. With the default logger, the curves stay in CSV files and nothing is sent anywhere."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from autorel.errors import AutorelError, require
from autorel.pipeline.presets import preset
from autorel.settings.base import flatten
from autorel.settings.project import TrackedSettings
from autorel.settings.values import as_numbers, checked
from autorel.store.cascades import Cascade
from autorel.store.stages import Serving, Stage
from autorel.store.workdir import Workdir

if TYPE_CHECKING:
    from autorel.evaluation.evaluation import Evaluation


class Tracker:
    """Records nothing."""

    def curves(self, name: str) -> Callable[[dict[str, float]], None] | None:
        return None

    def stage(self, stage: Stage, serving: Serving) -> None:
        pass

    def cascade(self, cascade: Cascade, trials: list[dict[str, Any]]) -> None:
        pass

    def evaluation(self, evaluation: "Evaluation") -> None:
        pass


class WandbTracker(Tracker):
    def __init__(self, run: Any, job: str, text: bool) -> None:
        self.run, self.job, self.text = run, job, text

    def _prefix(self, name: str) -> str:
        """Runs of ``train`` share their keys, so that stages compare on one chart."""
        return "" if self.job == "train" else f"{name}/"

    def _table(self, key: str, records: list[dict[str, Any]]) -> None:
        import wandb

        if records:
            self.run.log({key: wandb.Table(list(records[0]), [list(record.values()) for record in records])})

    def curves(self, name: str) -> Callable[[dict[str, float]], None]:
        prefix = self._prefix(name)
        for part in ("train", "validation"):
            self.run.define_metric(f"{prefix}{part}/*", step_metric=f"{prefix}step")
        return lambda figures: self.run.log({prefix + key: value for key, value in figures.items()})

    def stage(self, stage: Stage, serving: Serving) -> None:
        self.run.config.update(dict(flatten(stage.info.recipe, f"{self._prefix(stage.info.name)}stage.")), True)
        figures = {f"best/{key}": value for key, value in stage.info.validation.items()}
        figures["pairs_per_second"] = serving.pairs_per_second or 0
        self.run.log({self._prefix(stage.info.name) + key: value for key, value in figures.items()})

    def cascade(self, cascade: Cascade, trials: list[dict[str, Any]]) -> None:
        self.run.log({"calibration/accuracy": cascade.accuracy, "calibration/cost": cascade.cost})
        self._table("optuna/trials", trials)

    def evaluation(self, evaluation: "Evaluation") -> None:
        import matplotlib.pyplot  # noqa: F401  wandb.Image uses it without importing it.
        import wandb

        from autorel.report import charts, html

        metrics = evaluation.metrics
        self.run.log(
            {f"test/{key}": value for key, value in asdict(metrics.cascade).items() if isinstance(value, float)}
        )
        self.run.log({f"share/{name}": figures.share for name, figures in metrics.exits.items()})
        self._table("test/stages", [{"stage": name, **asdict(figures)} for name, figures in metrics.stages.items()])
        with html.style():
            self.run.log({f"plots/{key}": wandb.Image(figure) for key, figure in charts.figures(evaluation).items()})
        if self.text:
            self._table("test/mistakes", evaluation.mistakes)


def _without_contents(value: object) -> str:
    """A path as text, and of anything else only its type, since a data frame holds private text."""
    return os.fspath(value) if isinstance(value, os.PathLike) else type(value).__name__


@contextmanager
def tracking(settings: TrackedSettings, workdir: Workdir) -> Iterator[Tracker]:
    options, job = preset("logger", settings.logger, "csv"), settings.command
    if options["name"] != "wandb" or os.environ.get("NODE_RANK", "0") != "0":
        yield Tracker()
        return
    require("wandb", "train", "logger=wandb")
    import wandb

    workdir.root.mkdir(parents=True, exist_ok=True)
    # Flat keys, the same that a sweep file names, so that a sweep's own values are not recorded twice.
    config = msgspec.to_builtins(as_numbers(settings.chosen), enc_hook=_without_contents)
    text = checked("logger.text", options["text"], bool)
    try:
        run = wandb.init(
            project=options["project"],
            entity=options["entity"],
            group=options["group"] or workdir.root.absolute().name,
            job_type=job,
            config=config,
            dir=workdir.root,
            # The console and git's diff can hold private text, so neither is uploaded.
            settings=wandb.Settings(console="off", disable_git=True, save_code=False, quiet=True),
        )
    except wandb.Error as error:
        raise AutorelError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    with run:
        yield WandbTracker(run, job, text)
