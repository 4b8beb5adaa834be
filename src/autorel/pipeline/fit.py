"""``fit``: train what is out of date, tune the cascade and evaluate it."""

from autorel.console import say
from autorel.pipeline.cascade import build_cascade
from autorel.pipeline.command import Result, command
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.distillation import complete_students
from autorel.pipeline.early_exit import skip_exits
from autorel.pipeline.evaluate import report_on
from autorel.pipeline.fit_stages import default_stages, stage_specs
from autorel.pipeline.judges import require_prices
from autorel.pipeline.lineup import user_costs
from autorel.pipeline.project import Project
from autorel.pipeline.routing_spec import RoutingSpec
from autorel.pipeline.students import Teaching, payback
from autorel.pipeline.tracking import tracking
from autorel.routing.search import Fixed
from autorel.settings.project import FitSettings
from autorel.stages.kind import fields_read
from autorel.training.upkeep import teachers_first


@command(FitSettings)
def fit(settings: FitSettings) -> Result:
    """Train the stages that are out of date, tune the cascade and evaluate it.

    Returns
    -------
    Result
        The contents of ``metrics.json``, and the table ``predictions``.

    Examples
    --------
    >>> autorel.fit(frame, "runs/main", grades=["Bad", "Fair", "Good"], target={"accuracy": 0.85})
    """
    settings.refuse(["trainer.num_nodes"], "in fit; it belongs to train")
    project = Project(settings)
    project.leave_scores()
    routing = RoutingSpec(project)
    default = default_stages(project, routing)
    specs = {spec.name: spec for spec in stage_specs(project, default)}
    teaching, kinds = Teaching(project, specs), [spec.kind for spec in specs.values()]
    # A line-up that the user chose is remembered. Otherwise it stays "every trained stage".
    if project.state.stages or settings.given.get("stage") or (settings.sets("judges", "unlabelled") and not default):
        project.state.stages = list(specs)
    if project.state.stages or not project.stage_names():  # Fail before training, not after.
        if user_costs(project, list(specs)) is None:
            require_prices(kinds)
        if isinstance(routing.search, Fixed):
            routing.search.rule(tuple(range(len(specs))))

    dataset = Dataset(project, fields_read(kinds), trains=any(kind.trains for kind in kinds))
    complete_students(project.home)
    with tracking(settings, project.home) as tracker:
        bases = {name: spec.kind.built_on for name, spec in specs.items()}
        for name in teaching.in_order(teachers_first(list(specs), project.stage_infos(), bases)):
            spec = specs.pop(name)
            if not skip_exits(project, dataset.labelled, spec.kind, by_default=bool(default)):
                teaching.applied(spec, dataset).update(project, dataset, tracker, waiting=specs)
        tuned = build_cascade(project, routing, dataset, tracker)
        if settings.trial:  # A trial is ranked without the test rows.
            return tuned
        say(tuned.summary)
        if note := payback(project, project.out.cascade()):
            say(note)
        return report_on(project.out, tracker)
