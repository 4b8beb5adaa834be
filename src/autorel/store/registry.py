"""The calibrators and kinds of stage that a stored file may name. A name in a file never decides what is imported."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec

from autorel.errors import AutorelError
from autorel.routing import calibrators
from autorel.routing.calibrators import Calibrator


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def find_calibrator(name: str) -> type[Calibrator]:
    return find_class(name, Calibrator, "calibrator", [f"{calibrators.__name__}.{each}" for each in vars(calibrators)])


def find_class(name: str, base: type, group: str, built_in: Iterable[str]) -> Any:
    """The subclass of ``base`` with this full name, if it is built in or registered for the config ``group``."""
    for target in [name] if name in built_in else _registered(group):
        with suppress(ImportError, AttributeError, ValueError):  # It may belong to another project.
            found = resolve_name(target)
            if isinstance(found, type) and issubclass(found, base) and name in (target, class_name(found)):
                return found
    raise AutorelError(
        f"The {group} {name!r} is not built in, or both registered and installed. If you trust it, install it, and "
        f"name it as the _target_ of a ./conf/{group}/NAME.yaml or in an entry point of the group autorel.{group}s."
    )


def _registered(group: str) -> Iterator[str]:
    from importlib.metadata import entry_points

    yield from (f"{point.module}:{point.attr}" for point in entry_points(group=f"autorel.{group}s"))
    for path in sorted(Path("conf", group).glob("*.yaml")):
        try:
            config = msgspec.yaml.decode(path.read_bytes())
        except msgspec.DecodeError as error:
            raise AutorelError(f"{path} is not valid YAML. Mend it or remove it.") from error
        if isinstance(config, dict) and isinstance(config.get("_target_"), str):
            yield config["_target_"]
