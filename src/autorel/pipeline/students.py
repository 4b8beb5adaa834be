"""``fit unlabelled=``: which stage teaches the others, and when that pays for itself."""

from autorel.errors import AutorelError
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.distillation import read_pairs
from autorel.pipeline.lineup import CORE_HOUR, GPU_HOUR, dollars_per_million
from autorel.pipeline.project import Project
from autorel.pipeline.stage_spec import StageSpec
from autorel.scoring.cpu import usable_cores
from autorel.settings.project import FitSettings
from autorel.stages.heldout import score_held_out
from autorel.stages.kind import fields_read
from autorel.store.cascades import Cascade

DEFAULT_STUDENT = "minilm"


class Teaching:
    """Gives the trained stages of a line-up their teacher.

    That is the dearest judge or prompted stage. If there is none, it is the last trained stage.
    """

    def __init__(self, project: Project[FitSettings], specs: dict[str, StageSpec]) -> None:
        self._project, self._specs = project, dict(specs)
        self._unlabelled = project.stored_paths(project.settings.unlabelled, "unlabelled")
        self._judges = [name for name, spec in specs.items() if not spec.kind.trains]
        self._trained = [name for name, spec in specs.items() if spec.kind.trains and not spec.kind.built_on]
        self._teachers = (self._judges or self._trained[-1:]) if self._unlabelled else []
        self._teacher: str | None = None
        if self._unlabelled and specs.keys() <= {*self._judges, *self._teachers}:
            raise AutorelError(
                "unlabelled= needs a stage to teach and a dearer one to learn from, "
                f"as in stages=[{DEFAULT_STUDENT},prompted] or stages=[{DEFAULT_STUDENT}] judges=[gpt4o]."
            )

    def in_order(self, names: list[str]) -> list[str]:
        """The stages that may teach come first."""
        return sorted(names, key=lambda name: name not in self._teachers)

    def applied(self, spec: StageSpec, dataset: Dataset) -> StageSpec:
        """The spec with its teacher and the unlabelled pairs, if it is a student. With no labels, none can be."""
        if not self._unlabelled or spec.name in self._teachers or not len(dataset.labelled.table):
            return spec
        keys = {**spec.settings.given, "unlabelled": self._unlabelled}
        if not spec.kind.built_on:
            self._teacher = keys["teacher"] = self._teacher or self._dearest(dataset)
        return StageSpec.from_keys(keys)

    def _dearest(self, dataset: Dataset) -> str:
        project, kinds = self._project, [self._specs[name].kind for name in self._teachers]
        if any(kind.given for kind in kinds):
            pairs = read_pairs(self._unlabelled, project, fields_read(kind for kind in kinds if kind.given))
            kinds = [kind for kind in kinds if not kind.lacks(pairs).all()]
        if not kinds:
            raise AutorelError(
                f"The unlabelled pairs have no grade from {' or '.join(self._teachers)}. "
                "Have a sample of them graded, in a column of that name."
            )

        def cost(name: str) -> float:
            if name in project.state.costs:
                return project.state.costs[name]
            _, serving = score_held_out(project.stage(name), dataset.labelled, project.runtime)
            return dollars_per_million(serving, project.state.price_hour)

        return max((kind.name for kind in kinds), key=cost)


def payback(project: Project, cascade: Cascade) -> str:
    """A sentence on how many labels repay the cost of teaching. It is empty if no judge or prompted stage taught."""
    infos = [project.stage(name).info for name in cascade.names]
    judges = [ref for ref, info in zip(cascade.stages, infos, strict=True) if not info.training_seconds and ref.cost]
    teacher = next((ref for ref in judges if any(ref.name in info.teachers for info in infos)), None)
    if teacher is None:
        return ""
    students = [info for info in infos if teacher.name in info.teachers]
    grades = max(info.taught_rows for info in students)
    outlay, spent = grades * teacher.cost, f"{grades:,} grades from {teacher.name}"
    if cascade.dollars:
        hour = project.state.price_hour
        hour = (GPU_HOUR if project.runtime.on_gpu() else CORE_HOUR * usable_cores()) if hour is None else hour
        # Like the costs, the outlay is in millionths of a dollar.
        outlay += sum(info.training_seconds for info in students) / 3600 * hour * 1e6
        spent = f"${outlay / 1e6:.3g}, for {spent} and the training"
    if (saving := teacher.cost - cascade.cost) <= 1e-9 * teacher.cost:
        return (
            f"Teaching took {spent}, and does not pay back at this target: the cascade is no cheaper than "
            f"{teacher.name}. To trade accuracy for cost: autorel cascade target.max_drop=0.03"
        )
    labels = float(f"{outlay / saving:.2g}")
    return (
        f"Teaching took {spent}. Against asking {teacher.name} for all, it pays back after about {labels:,.0f} labels."
    )
