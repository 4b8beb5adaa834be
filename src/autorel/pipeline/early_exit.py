"""Early exits in ``fit`` and ``cascade``: whether to teach them, and how soon pairs may leave."""

from dataclasses import replace

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from autorel.console import say
from autorel.data.labels import Labelled
from autorel.data.pairs import Pairs
from autorel.data.scores import Scores, with_stage
from autorel.pipeline.lineup import LineUp, TunedLineUp
from autorel.pipeline.project import Project
from autorel.routing.calibrators import Calibrator
from autorel.routing.combiners import Combiner, Remapped
from autorel.routing.crossfit import Fits, Predictions, Sample
from autorel.routing.early_exit import EARLY, WHOLE, ExitRule
from autorel.routing.exit_margin import Certificate, ExitSample, can_certify, certify
from autorel.routing.policy import Policy, fit_corrections
from autorel.routing.router import Thresholds
from autorel.routing.search import Sweep
from autorel.routing.skill import measure_skill
from autorel.routing.target import Target
from autorel.routing.tuning import Tuned, Tuner
from autorel.settings.project import FitSettings
from autorel.settings.values import as_typed
from autorel.stages.early_exit import EarlyExitStage, layers_of
from autorel.stages.kind import StageKind, kind_of
from autorel.store.cascades import EarlyExits, sample_of
from autorel.store.stages import Stage
from autorel.tables.text import query_groups

EXIT_STAGES = ["minilm_early", "minilm"]
"""The default line-up."""
MIN_LAYERS = 4
MAX_WORK = 0.95
"""Exits that leave more of the work than this are not worth a changed grade."""


def skip_exits(project: Project[FitSettings], labelled: Labelled, kind: StageKind, by_default: bool) -> bool:
    """Whether ``fit`` leaves out an early-exit stage that the user did not ask for. If so, it says why."""
    if not (base := kind.built_on):
        return False
    unused = "" if project.settings.unlabelled is None else " unlabelled= was not used: it serves only early exits."
    if by_default and kind.name not in project.stage_names() and (why := _why_no_exits(project, labelled, base)):
        say(f"{base} gets no early exits: {why}.{unused}")
        return True
    if labelled.pooled and not project.state.stages:  # It was made earlier, from more labels.
        say(f"{kind.name} is left out of the line-up: there are too few labels to certify early exits.{unused}")
        project.state.stages = [name for name in project.stage_names() if name != kind.name]
        return True
    return False


def _why_no_exits(project: Project, labelled: Labelled, name: str) -> str | None:
    """Why teaching exits to a stage would be a waste of time."""
    groups = query_groups(labelled.rows("calibration")["query"].to_pylist())
    if layers_of(project.stage(name)) < MIN_LAYERS:
        return f"they pay only in a BERT or RoBERTa of {MIN_LAYERS} layers or more, without LoRA"
    if labelled.pooled or not can_certify(groups, project.state.target):
        return "there are too few labels to certify them"
    if project.runtime.on_gpu():
        return f"they are meant for CPUs. To add them: stages={as_typed(EXIT_STAGES)}"
    return None


def tune_exits(
    project: Project, labelled: Labelled, stages: LineUp, calibrator: Calibrator | None
) -> TunedLineUp | None:
    """Tune a line-up of an encoder and its early-exit stage. None means that it must be tuned as usual.

    That is so for any other line-up, for cross-validated labels, for labels with another number of grades than the
    exits give, and for an accuracy target that is out of reach.
    """
    members = sorted(stages.members, key=lambda ref: not kind_of(project.stage(ref.name)).built_on)
    stage, target, names = project.stage(members[EARLY].name), project.state.target, [ref.name for ref in members]
    kind = kind_of(stage)
    if len(members) != 2 or not isinstance(kind, EarlyExitStage):
        return None
    if stage.info.teachers != {names[WHOLE]: project.stage(names[WHOLE]).info.version}:
        return None
    if labelled.pooled or len(stage.scale) != len(labelled.scale):
        return None

    stages = replace(stages, members=members, scores=Scores(stages.scores.table, names, stages.scores.grades))
    table, rows = stages.scores.table, stages.scores.of_split("calibration")
    outputs = kind.outputs(stage, project.runtime, Pairs.stored(table, kind.reads), "held-out")
    sample = sample_of(rows, members)
    # Both stages get the whole model's remap. Fitted apart, they would differ even on pairs that took no exit.
    sample = replace(sample, probabilities=sample.probabilities[[WHOLE, WHOLE]])
    fits = Tuner(sample, "fused", calibrator, Sweep()).fits["single"]
    with threadpool_limits(1):
        folds = [(_rule(combiner), part) for combiner, part in fits.held_out.folds]
        calibration = ExitSample(outputs[:, table["split"].to_numpy() == "calibration"], rows.groups, folds)
        unseen = kind.unseen_pairs(stage, labelled)
        unlabelled = _sample(kind.outputs(stage, project.runtime, unseen, "unseen"), unseen, fits.combiner)
        certificate = certify(calibration, rows.labels, unlabelled, target)
    if certificate is None and target.drop is None:
        return None

    served, taken = calibration.probabilities(certificate.margin if certificate else None)
    combiner, predictions = fits.combiner, fits.held_out
    exits, work = None, float(kind.work[taken].mean())
    note = f"{names[EARLY]} is not used, as these calibration queries certify no margin that saves work."
    if certificate and work <= MAX_WORK:
        exits = EarlyExits(
            margin=certificate.margin,
            depths=[*kind.depths, kind.layers],
            shares=(np.bincount(taken, minlength=len(kind.work)) / len(taken)).tolist(),
            differing=float((calibration.grades(certificate.margin) != calibration.whole).mean()),
            drop=None if target.drop is None else max(-certificate.low, 0.0),
        )
        held_out = ExitSample(outputs, stages.scores.groups, [(_rule(fits.combiner), np.arange(len(table)))])
        stages = _at_margin(stages, *held_out.probabilities(certificate.margin), len(kind.depths), work)
        sample = replace(sample, probabilities=np.stack([served, sample.probabilities[WHOLE]]))
        combiner, predictions = _recalibrated(fits, sample, calibrator)
        note = _note(stages, stage, exits, certificate, target)
    index = EARLY if exits else WHOLE
    rule, corrects = Thresholds.alone(index), bool(exits) and _regrades(combiner)
    state, skill = predictions.route(rule), measure_skill(predictions, rule, corrects)
    policy = Policy(combiner, rule, fit_corrections(state, rows.labels) if corrects else {})
    accuracy = float((state.grade == rows.labels).mean())
    cost, alone = stages.members[index].cost, combiner if isinstance(combiner, Remapped) else None
    return TunedLineUp(stages, Tuned(policy, "single", accuracy, cost, [], skill, alone, WHOLE, note), exits)


def _regrades(combiner: Combiner) -> bool:
    return isinstance(combiner, Remapped) and EARLY in combiner.regraded


def _recalibrated(fits: Fits, served: Sample, calibrator: Calibrator | None) -> tuple[Combiner, Predictions]:
    """Calibration for the scores that are served, with the very grades that were certified.

    A remap that decides the grades has to stay, so there the policy corrects the confidence instead.
    """
    if _regrades(fits.combiner):
        return fits.combiner, Predictions(served, fits.held_out.folds)

    def own_grades(combiner: Combiner) -> Combiner:
        return msgspec.structs.replace(combiner, regraded=()) if isinstance(combiner, Remapped) else combiner

    fits = Tuner(served, "fused", calibrator, Sweep()).fits["single"]
    folds = [(own_grades(combiner), rows) for combiner, rows in fits.held_out.folds]
    return own_grades(fits.combiner), Predictions(served, folds)


def _rule(combiner: Combiner) -> ExitRule:
    return ExitRule.serving(combiner, EARLY)


def _sample(outputs: np.ndarray, pairs: Pairs, combiner: Combiner) -> ExitSample | None:
    read = np.flatnonzero(~np.isnan(outputs).any((0, 2)))
    if len(set(queries := list(pairs.take(read).queries))) < 2:
        return None
    return ExitSample(outputs[:, read], query_groups(queries), [(_rule(combiner), np.arange(len(read)))])


def _at_margin(stages: LineUp, probabilities: np.ndarray, taken: np.ndarray, exits: int, work: float) -> LineUp:
    """The early-exit stage's cost is its share of the whole model's work, which no noise in timing can change."""
    (early, whole), scores = stages.members, stages.scores
    probabilities = np.where((taken < exits)[:, None], probabilities, scores.probabilities[WHOLE])
    speed = whole.pairs_per_second and whole.pairs_per_second / work
    early = msgspec.structs.replace(early, cost=whole.cost * work, pairs_per_second=speed)
    table = scores.table.drop_columns(
        [name for name in scores.table.column_names if name.startswith(f"{early.name}.p")]
    )
    table = with_stage(table, early.name, probabilities)
    return replace(stages, members=[early, whole], scores=Scores(table, scores.stages, scores.grades))


def _note(stages: LineUp, stage: Stage, exits: EarlyExits, certificate: Certificate, target: Target) -> str:
    early, whole = stages.members
    lines = [
        f"{exits.describe(exits.shares)} That is {early.cost / whole.cost:.0%} of the work of {whole.name}, "
        f"and changes {exits.differing:.1%} of its grades."
    ]
    if exits.drop is not None and target.risk is not None:
        basis = "by the labels" if certificate.by_labels else "by how rarely unlabelled pairs get another grade"
        lines.append(
            f"The drop in accuracy is at most {exits.drop:.4f}, with {target.confidence:.0%} confidence, {basis}."
        )
    if early.pairs_per_second and whole.pairs_per_second:
        pairs = stage.info.training_seconds / (1 / whole.pairs_per_second - 1 / early.pairs_per_second)
        lines.append(f"{early.name} repays its teaching after about {float(f'{pairs:.2g}'):,.0f} pairs.")
    return "\n".join(lines)
