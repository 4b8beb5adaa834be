"""The router, calibrator and search that the settings ask for, or that the work directory remembers."""

from pkgutil import resolve_name
from typing import Literal

from autorel.bounds import Count, Share
from autorel.errors import AutorelError
from autorel.pipeline.presets import preset
from autorel.pipeline.project import Project
from autorel.routing.calibrators import Calibrator
from autorel.routing.crossfit import Sample
from autorel.routing.search import Fixed, Optuna, Search, Sweep
from autorel.routing.tuning import Tuner
from autorel.settings.project import RoutingSettings
from autorel.settings.values import as_numbers, checked


class RoutingSpec:
    """How to tune. A fault in these settings is found here, before any stage is trained."""

    def __init__(self, project: Project[RoutingSettings]) -> None:
        settings, self._state, presets = project.settings, project.state, project.state.presets
        router = preset("router", presets.get("router"), "fused")["name"]
        self.router: str = checked("router", router, Literal["paper", "fused"])
        self.seed = settings.seed % 2**32
        self.calibrator = _calibrator(preset("calibrator", presets.get("calibrator"), "auto"))
        self.search: Search | Fixed = Sweep()
        search = preset("thresholds", presets.get("thresholds"), "sweep")
        if search["name"] == "optuna":
            self.search = Optuna(checked("thresholds.trials", search["trials"], Count), self.seed)
        elif search["name"] == "fixed":
            settings.refuse(["target"], "with thresholds=fixed, which leaves nothing to choose")
            self.search = Fixed(checked("thresholds.tau", search["tau"] or [], list[Share]))
        if settings.target.get("cost") is not None:
            settings.refuse(["target.confidence"], "with target.cost, which is always a point estimate")
        self.target = None if isinstance(self.search, Fixed) else project.state.target

    @property
    def orders_stages(self) -> bool:
        """Whether tuning puts the stages in order of cost. Otherwise the user's order stands."""
        return self.router == "fused" and self.target is not None

    @property
    def suits_exits(self) -> bool:
        """Whether these settings leave the margin of early exits to be tuned."""
        return self.orders_stages and self._state.target.cost is None and not self._state.costs

    def tuner(self, sample: Sample) -> Tuner:
        return Tuner(sample, self.router, self.calibrator, self.search, self.seed)


def _calibrator(config: dict[str, object]) -> Calibrator | None:
    target = config.pop("_target_", "")
    try:
        calibrator = None if target is None else resolve_name(str(target))(**as_numbers(config))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise AutorelError(f"Cannot make the calibrator from _target_: {target!r}. {error}") from error
    if not isinstance(calibrator, Calibrator | None):
        raise AutorelError("A calibrator must be a subclass of autorel.routing.calibrators.Calibrator.")
    return calibrator
