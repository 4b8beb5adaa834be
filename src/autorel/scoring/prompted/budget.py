"""A spending cap that requests in flight cannot overshoot."""

import threading

from autorel.errors import AutorelError


class Budget:
    """Each request first reserves the most that it could cost, and then settles for what it did."""

    def __init__(self, cap: float) -> None:
        self.cap, self.spent = cap, 0.0
        self._reserved: list[float] = []
        self._changed = threading.Condition()

    def reserve(self, most: float) -> None:
        with self._changed:
            while self.spent + sum(self._reserved) + most > self.cap:
                if not self._reserved:
                    raise AutorelError(
                        f"Stopped at the spending cap of ${self.cap:g}, with ${self.spent:.4g} spent. "
                        "The answers so far are cached: run it again, or raise stage.max_dollars= "
                        "(in annotate, max_dollars=)."
                    )
                self._changed.wait()
            self._reserved.append(most)

    def settle(self, most: float, cost: float) -> None:
        with self._changed:
            self._reserved.remove(most)
            self.spent += cost
            self._changed.notify_all()
