"""Spending caps that renew each hour, day or month, and outlast a restart."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from autorel.errors import AutorelError
from autorel.scoring.prompted.budget import Budget
from autorel.settings.serve import Period
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir


class CapReached(AutorelError):
    """A paid stage has spent its cap, which renews in ``seconds``."""

    def __init__(self, message: str, seconds: int) -> None:
        super().__init__(message)
        self.seconds = seconds


def now() -> datetime:
    return datetime.now(UTC)


def period_around(moment: datetime, period: Period) -> tuple[datetime, datetime]:
    """The start and the end of the hour, day or month."""
    hour = moment.replace(minute=0, second=0, microsecond=0)
    if period == "hour":
        return hour, hour + timedelta(hours=1)
    if period == "day":
        return hour.replace(hour=0), hour.replace(hour=0) + timedelta(days=1)
    start = hour.replace(day=1, hour=0)
    return start, (start + timedelta(days=32)).replace(day=1)


class PeriodBudget(Budget):
    """A cap for each period. Every period's spending is kept in a file of its own in ``folder``."""

    def __init__(self, cap: float, period: Period, folder: Path) -> None:
        super().__init__(cap)
        self.period, self._folder = period, folder
        folder.mkdir(parents=True, exist_ok=True)

    def spent_now(self) -> float:
        """The present period's spending."""
        with self._changed:
            ledger = self._folder / f"{self.period}-{period_around(now(), self.period)[0]:%Y-%m-%dT%H}"
            if ledger != self._ledger:
                self.spent, self._ledger = 0.0, None
                self.keep_in(ledger)
            return self.spent

    def reserve(self, limit: float) -> None:
        self.spent_now()
        try:
            super().reserve(limit)
        except AutorelError as error:
            end = period_around(moment := now(), self.period)[1]
            raise CapReached(
                f"A paid stage has reached its cap of ${self.cap:g} for this {self.period}, which ends at "
                f"{end:%Y-%m-%d %H:%M} UTC. To spend more, start the server with a higher max_dollars=.",
                int((end - moment).total_seconds()) + 1,
            ) from error


@dataclass(frozen=True, kw_only=True)
class ServiceRuntime(Runtime):
    """A runtime whose caps are for a ``period``. ``held`` keeps the lock that stops a second server spending too."""

    workdir: Workdir
    period: Period
    held: ExitStack
    remembered_pairs: int = 30_000  # Few, so that a server's memory soon stops growing.
    budgets: dict[str, PeriodBudget] = field(default_factory=dict, compare=False)

    def budget(self, stage: str, own_cap: float) -> Budget:
        payer, cap = (stage, own_cap) if self.max_dollars is None else ("", self.max_dollars)
        if not self.budgets:
            self.held.enter_context(self.workdir.lock("serve-spending", "serving a paid stage"))
        if payer not in self.budgets:
            folder = self.workdir.root / "jobs" / "serve" / hashlib.sha256(payer.encode()).hexdigest()[:16]
            self.budgets[payer] = PeriodBudget(cap, self.period, folder)
        self.budgets[payer].cap = cap  # A refit may have changed it.
        return self.budgets[payer]

    @property
    def spent(self) -> float:
        return sum(budget.spent_now() for budget in list(self.budgets.values()))
