"""A spending cap that counts the requests in flight."""

import threading
from pathlib import Path

from autorel.errors import CapReached

HEADROOM = 2
"""Once a server has billed more than a request's limits allow, reserve this many times its worst excess."""


class Budget:
    """Each request first reserves the most that it could cost, and is then charged its real cost.

    Some servers bill thinking tokens beyond ``max_tokens``, so the true maximum has to be learnt from the bills. One
    request may be in flight at first, and one more for each bill. A bill above its reservation raises all others.
    """

    def __init__(self, cap: float) -> None:
        self.cap, self.spent = cap, 0.0
        self._reserved: list[float] = []
        self._scale, self._bills = 1.0, 0
        self._ledger: Path | None = None
        self._changed = threading.Condition()

    def keep_in(self, ledger: Path) -> None:
        """Record the spending in a file, and carry on from what an earlier process recorded there."""
        with self._changed:
            if self._ledger is None and ledger.exists():
                self.spent, self._scale = map(float, ledger.read_text().split())
            self._ledger = ledger

    def reserve(self, limit: float) -> None:
        with self._changed:
            while limit and (self._committed() + limit * self._scale > self.cap or len(self._reserved) > self._bills):
                if not self._reserved:
                    raise CapReached(
                        f"Stopped at the spending cap of ${self.cap:g}, with ${self.spent:.4g} spent. "
                        "The answers so far are kept: run it again, or raise stage.max_dollars= "
                        "(in annotate, max_dollars=)."
                    )
                self._changed.wait()
            self._reserved.append(limit)
            self._record()

    def settle(self, limit: float, cost: float | None) -> None:
        """``cost`` is None if the request may have been billed and the server did not say how much."""
        with self._changed:
            self._reserved.remove(limit)
            self.spent += limit * self._scale if cost is None else cost
            self._bills += cost != 0
            if cost and cost > limit:
                self._scale = max(self._scale, HEADROOM * cost / limit)
            self._changed.notify_all()
            self._record()

    def _committed(self) -> float:
        return self.spent + sum(self._reserved) * self._scale

    def _record(self) -> None:
        if self._ledger:  # Requests in flight count as spent, since a process that dies never settles them.
            partial = self._ledger.with_suffix(".partial")
            partial.write_text(f"{self._committed()} {self._scale}")
            partial.replace(self._ledger)
