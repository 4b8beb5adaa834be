"""Composing a command's settings with Hydra, and handing them on as plain, checked values."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autorel.commands.arguments import AS_TYPED, parse_arguments, text_value
from autorel.errors import AutorelError, suggest

PACKAGE = Path(__file__).parent.parent
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent.parent / "conf"
GROUPS = ("data", "stage", "trainer", "logger", "router", "calibrator", "thresholds", "experiment")
PROJECT_COMMANDS = ("train", "cascade", "fit")


def run_command(command: str, arguments: Iterable[str]) -> Any:
    return import_module(f"autorel.commands.{command}").run(parse_arguments(arguments))


@dataclass(frozen=True)
class Settings:
    """``given`` holds the arguments as typed, and ``chosen`` the keys that they or an experiment set."""

    values: dict[str, Any]
    given: dict[str, str]
    chosen: frozenset[str]

    def __getitem__(self, key: str) -> Any:
        value: Any = self.values
        for part in key.split("."):
            value = value[part]
        return value

    def typed(self, key: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self[key], kind)
        except msgspec.ValidationError as error:
            cause, _, place = str(error).partition(" - at `$")
            name = key + re.sub(r"\[\d+\]|`", "", place)
            raise AutorelError(f"{name}={self.given.get(name, self[name])} is not valid: {cause}.") from error

    def required(self, key: str, example: str) -> Any:
        if not self[key]:
            raise AutorelError(f"This command needs {key}=, as in {key}={example}.")
        return self[key]

    def flat(self) -> dict[str, Any]:
        return dict(_flatten(self.values))

    def sets(self, *sections: str) -> bool:
        return any(within(key, sections) for key in self.chosen)

    def refuse(self, sections: Iterable[str], reason: str) -> None:
        refuse(self.given, sections, reason)


def within(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def refuse(given: Mapping[str, str], sections: Iterable[str], reason: str) -> None:
    sections = list(sections)
    for key in given:
        if within(key, sections):
            raise AutorelError(f"{key} would have no effect {reason}. Leave it out.")


def load_settings(command: str, given: Mapping[str, str]) -> Settings:
    config = "project" if command in PROJECT_COMMANDS else command
    groups = {key: value for key, value in given.items() if key in GROUPS}
    if config != "project":
        for key in groups.keys() - ({"logger"} if command == "evaluate" else set()):
            raise AutorelError(f"{command} has no key {key}. See autorel {command} --help.")
    base = _compose(config, groups)
    known = dict(_flatten(base))
    for key in given.keys() - groups.keys():
        if key not in known:
            raise AutorelError(_unknown(command, key, known))
    plain = {key: value for key, value in given.items() if key not in AS_TYPED and key not in groups}
    values = _compose(config, groups | plain) if plain else base
    for key in given.keys() & AS_TYPED:
        section, _, last = key.rpartition(".")
        (values[section] if section else values)[last] = text_value(key, given[key])
    chosen = set(given)
    if groups.pop("experiment", None):
        without = dict(_flatten(_compose(config, groups)))
        chosen |= {key for key, value in known.items() if without.get(key) != value}
    return Settings(values, dict(given), frozenset(chosen))


def options(group: str) -> list[str]:
    return sorted({path.stem for folder in (CONF, Path("conf")) for path in folder.glob(f"{group}/*.yaml")})


def stage_keys(stage: str | None) -> set[str]:
    return {key for key, _ in _flatten(_compose("project", {"stage": stage} if stage else {}))}


def _compose(config: str, overrides: Mapping[str, str]) -> dict[str, Any]:
    for group in overrides.keys() & set(GROUPS):
        if (name := overrides[group]) not in (names := options(group)) and (group, name) != ("experiment", "null"):
            raise AutorelError(f"There is no {group}={name}.{suggest(name, names)} The choices are {', '.join(names)}.")
    words = [f"{key}={value}" for key, value in overrides.items() if (key, value) != ("experiment", "null")]
    if Path("conf").is_dir():  # The user's own stages and experiments.
        words.append("hydra.searchpath=[file://conf]")
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            values = OmegaConf.to_container(compose(config, words), resolve=True, throw_on_missing=False)
    except (HydraException, MissingConfigException, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise AutorelError(f"Cannot use {' '.join(words)[:200]}: {str(error).strip().splitlines()[0]}") from error
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _unknown(command: str, key: str, known: Mapping[str, Any]) -> str:
    group = key.partition(".")[0]
    hint = suggest(key, [*known, *GROUPS])
    if group in GROUPS and "." in key:
        for name in options(group):
            if key in dict(_flatten(_compose("project", {group: name}))) and command in PROJECT_COMMANDS:
                return f"{key} belongs to another choice of {group}, such as {group}={name}."
    return f"{command} has no key {key}.{hint} See autorel {command} --help."
