"""``autorel fit``: train what is out of date, tune the cascade and evaluate it."""

from collections.abc import Mapping
from typing import Any

from autorel.commands import evaluate, lineup
from autorel.commands.cascade import Method
from autorel.commands.labelled import Source
from autorel.commands.project import Project
from autorel.commands.settings import load_settings, options, refuse, stage_keys, within
from autorel.commands.teaching import complete_students
from autorel.commands.tracking import tracking
from autorel.commands.train import ORIGIN_KEYS, Order, stored_arguments
from autorel.console import say
from autorel.errors import AutorelError, suggest
from autorel.routing.search import Fixed
from autorel.training.upkeep import teachers_first

DEFAULT_STAGES = ["minilm2", "minilm"]


def run(given: Mapping[str, str]) -> dict[str, Any]:
    refuse(given, ["scores", "restore"], "in fit; it belongs to cascade")
    refuse(given, ["teacher", "unlabelled", "trainer.num_nodes"], "in fit; it belongs to train")
    settings = load_settings("fit", {key: value for key, value in given.items() if not key.startswith("stage.")})
    project = Project(settings)
    project.leave_scores()
    method = Method(settings)
    orders = _orders(project, given)
    if project.memory.stages or "stage" in given:
        project.memory.stages = [order.name for order in orders]
    if project.memory.stages or not project.stage_names():  # Fail before training, not after.
        lineup.given_costs(project, [order.name for order in orders])
        if isinstance(method.search, Fixed):
            method.search.rule(tuple(range(len(orders))))

    source = Source(project)
    complete_students(project.home)
    with tracking(settings, "fit", project.home) as tracker:
        waiting = {order.name: order for order in orders}
        for name in teachers_first(list(waiting), {name: project.stage(name).info for name in project.stage_names()}):
            waiting.pop(name).update(project, source, tracker, waiting)
        tuned = method.build(project, source, tracker)
        if project.out != project.home:  # A trial is ranked without the test rows.
            return tuned
        return evaluate.report_on(project.out, tracker)


def _orders(project: Project, given: Mapping[str, str]) -> list[Order]:
    """A stage that exists keeps the settings that it was trained with, unless this command replaces them."""
    if "stage" in given and "stages" in given:
        raise AutorelError("Give either stage= or stages=[…], not both.")
    names = [given["stage"]] if "stage" in given else project.memory.stages or project.stage_names() or DEFAULT_STAGES
    if "stage.name" in given and len(names) > 1:
        raise AutorelError("stage.name would give every stage one name. Use it with autorel train.")
    shared = {key: value for key, value in given.items() if within(key, (*ORIGIN_KEYS, "trainer")) and key != "stage"}
    orders, unused = [], {key for key in shared if key.startswith("stage.")}
    for name in names:
        if name in project.stage_names():
            own = stored_arguments(project.stage(name))
            if kept := [f"{key}={value}" for key, value in own.items() if key not in {"stage", "stage.name", *shared}]:
                say(f"{name} keeps {' '.join(kept)} from its last training.")
        elif name in options("stage"):
            own = {"stage": name}
        else:
            known = [*options("stage"), *project.stage_names()]
            raise AutorelError(f"There is no stage {name}.{suggest(name, known)} The choices are {', '.join(known)}.")
        fitting = stage_keys(own.get("stage"))
        unused -= fitting
        taken = {key: value for key, value in shared.items() if key in fitting or not key.startswith("stage.")}
        orders.append(Order(load_settings("fit", own | taken)))
    for key in unused:
        raise AutorelError(f"No stage in the line-up has the key {key}.{suggest(key, fitting)}")
    return orders
