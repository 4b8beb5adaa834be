"""A stage's latest probabilities, so that a repeated pair is scored once."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np


class Cache:
    """Holds up to ``capacity`` pairs, and forgets the one unused for longest."""

    def __init__(self, grades: int, capacity: int) -> None:
        self.capacity = capacity
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        self._values = np.empty((capacity, grades))

    def get(self, keys: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the keys that are here, and their probabilities."""
        found = [position for position, key in enumerate(keys) if key in self._slots]
        for position in found:
            self._slots.move_to_end(keys[position])
        return np.array(found, np.int64), self._values[[self._slots[keys[position]] for position in found]]

    def put(self, keys: Sequence[bytes], probabilities: np.ndarray) -> None:
        slots = self._slots
        for key in keys:
            if key not in slots:
                slots[key] = len(slots) if len(slots) < self.capacity else slots.popitem(last=False)[1]
        kept = [position for position, key in enumerate(keys) if key in slots]
        self._values[[slots[keys[position]] for position in kept]] = probabilities[kept]
