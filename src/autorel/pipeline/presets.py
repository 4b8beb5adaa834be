"""The presets in ``conf/``, composed by Hydra into plain dicts. No config object leaves this module."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import msgspec

from autorel.errors import AutorelError, suggest
from autorel.settings.base import Preset, flatten

PACKAGE = Path(__file__).parent.parent
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent.parent / "conf"
GROUPS = ("data", "stage", "trainer", "logger", "router", "calibrator", "thresholds", "experiment")

Composed = tuple[dict[str, Any], dict[str, str]]
"""The composed values, and the preset that each group ended up with."""


def options(group: str) -> list[str]:
    """The names of autorel's presets in a group, and of the user's own in ``./conf``."""
    return sorted({path.stem for folder in (CONF, Path("conf")) for path in folder.glob(f"{group}/*.yaml")})


def split(choice: Preset, default: str) -> tuple[Any, dict[str, Any]]:
    """The preset that a key names, and the dotted keys that it changes."""
    changes = dict(flatten(choice)) if isinstance(choice, Mapping) else {"preset": choice}
    name = changes.pop("preset", None)
    return default if name is None else name, changes


def preset(group: str, choice: Preset, default: str, experiment: str | None = None) -> dict[str, Any]:
    """A preset's values with the caller's changes. Hydra never sees those, so no text in them is interpreted."""
    name, changes = split(choice, default)
    values = _values(group, name, experiment)
    known = dict(flatten(values))
    for key, value in changes.items():
        if key not in known or key == "_target_":
            raise _unknown(group, key, list(known))
        if key == "name" and group != "stage" and value != known[key]:
            raise AutorelError(f"{group}.name cannot be changed. Choose another preset, as in {group}={value}.")
        *sections, last = key.split(".")
        reduce(getitem, sections, values)[last] = value
    return values


def experiment_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that ``experiment=`` sets. Those of a stage are left to that stage, which composes its own."""
    if not keys.get("experiment"):
        return {}
    named = {group: keys[group] for group in GROUPS if isinstance(keys.get(group), str) and group != "data"}
    values, chosen = _compose(named)
    set_keys = chosen | dict(flatten(values))
    if "data" in keys:
        set_keys = {key: value for key, value in set_keys.items() if key.partition(".")[0] != "data"}
    return {key: value for key, value in set_keys.items() if not key.startswith("stage.") and "_target_" not in key}


def _values(group: str, name: str, experiment: str | None = None) -> dict[str, Any]:
    """Loading Hydra takes longer than some commands do, so a built-in preset that includes no other is just read."""
    if experiment is None and name in options(group) and not Path("conf", group, f"{name}.yaml").exists():
        values = msgspec.yaml.decode((CONF / group / f"{name}.yaml").read_bytes())
        if "defaults" not in values:
            return values
    return _compose({group: name, "experiment": experiment})[0][group]


def _compose(choices: Mapping[str, str | None]) -> Composed:
    for group, name in choices.items():
        if name is not None and name not in (names := options(group)):
            raise AutorelError(f"There is no {group}={name}.{suggest(name, names)} The choices are {', '.join(names)}.")
    words = [f"{group}={name}" for group, name in choices.items() if name is not None]
    # The user's own files may change between two calls, so they are not cached.
    return _load(*words) if Path("conf").is_dir() else deepcopy(_load_once(*words))


def _load(*words: str) -> Composed:
    # Not hydra.initialize(), which is global, and so fails inside the caller's own Hydra program.
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path
    from hydra.errors import HydraException, MissingConfigException
    from hydra.types import RunMode
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    own = ["hydra.searchpath=[file://conf]"] if Path("conf").is_dir() else []
    try:
        loader = ConfigLoaderImpl(create_config_search_path(str(CONF)))
        config = loader.load_configuration("presets", [*words, *own, "hydra.job.name=autorel"], RunMode.RUN, False)
        chosen = {group: name for group in GROUPS if (name := config.hydra.runtime.choices.get(group))}
        values: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, [*{*config} - {"hydra"}]), resolve=True)
    except (HydraException, MissingConfigException, OmegaConfBaseException) as error:
        raise AutorelError(f"Cannot use {' '.join(words)}: {str(error).strip().splitlines()[0]}") from error
    for group in chosen.keys() & {"stage", "calibrator", "experiment"}:
        users, built_in = (folder / group / f"{chosen[group]}.yaml" for folder in (Path("conf"), CONF))
        if users.exists() and built_in.exists() and users.read_bytes() != built_in.read_bytes():
            raise AutorelError(f"{users} has the name of one of autorel's own presets, which would hide it. Rename it.")
    return values, chosen


_load_once = cache(_load)


def _unknown(group: str, key: str, known: list[str]) -> AutorelError:
    for name in options(group):
        if key != "_target_" and key in dict(flatten(_values(group, name))):
            return AutorelError(f"{group}.{key} belongs to another choice of {group}, such as {group}={name}.")
    hint = suggest(f"{group}.{key}", [f"{group}.{each}" for each in known])
    return AutorelError(f"There is no key {group}.{key}.{hint}")
