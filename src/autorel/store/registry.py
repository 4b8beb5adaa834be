"""The calibrators that a stored cascade may name. A name in a file never decides what is imported."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

import msgspec

from autorel.errors import AutorelError
from autorel.routing import calibrators
from autorel.routing.calibrators import Calibrator

ENTRY_POINTS = "autorel.calibrators"


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def find_calibrator(name: str) -> type[Calibrator]:
    """The built-in or registered calibrator whose class has this full name."""
    for found in _candidates():
        if isinstance(found, type) and issubclass(found, Calibrator) and class_name(found) == name:
            return found
    raise AutorelError(
        f"The calibrator {name!r} is not built in, or both registered and installed. If you trust it, install it, and "
        f"name it as the _target_ of a ./conf/calibrator/NAME.yaml or in an entry point of the group {ENTRY_POINTS}."
    )


def _candidates() -> Iterator[object]:
    yield from vars(calibrators).values()
    from importlib.metadata import entry_points

    for target in [*_configured(), *(f"{point.module}:{point.attr}" for point in entry_points(group=ENTRY_POINTS))]:
        with suppress(ImportError, AttributeError, ValueError):  # It may belong to another project.
            yield resolve_name(target)


def _configured() -> Iterator[str]:
    for path in sorted(Path("conf/calibrator").glob("*.yaml")):
        try:
            config = msgspec.yaml.decode(path.read_bytes())
        except msgspec.DecodeError as error:
            raise AutorelError(f"{path} is not valid YAML. Mend it or remove it.") from error
        if isinstance(config, dict) and isinstance(config.get("_target_"), str):
            yield config["_target_"]
