"""Grades that came back from people, and how they join the labelled pairs."""

from autorel.data.labels import Labelled
from autorel.store.workdir import Workdir


def with_reviewed(labelled: Labelled, workdir: Workdir) -> Labelled:
    return labelled
