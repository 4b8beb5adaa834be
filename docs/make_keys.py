"""Write docs/keys.md from the commands' settings and the comments in conf/.

python docs/make_keys.py
"""

import re
from pathlib import Path

from autorel.cli.commands import COMMANDS
from autorel.pipeline.presets import CONF, GROUPS
from autorel.settings.base import Key
from autorel.settings.values import as_typed
from autorel.store.project import ProjectState

INTRODUCTION = """\
# Every key

Commands take `key=value` arguments, and the [Python functions](python.md) take the same keys.

- Paths and names are taken as typed. A list goes in brackets, and an item that holds a comma in quotes.
- A key that is unknown, or would have no effect, is an error.
- A work directory remembers the keys marked • once `train`, `cascade` or `fit` has succeeded with them.

`python docs/make_keys.py` writes this page from the code."""
REMEMBERED = {*ProjectState.__struct_fields__, "price", "router", "calibrator", "thresholds"}
PROJECT_KEYS = {name for command in ("train", "cascade", "fit") for name in COMMANDS[command].known_keys()}
OWN_FILES = {("queries", "search"), ("queries", "serve"), ("products", "serve")}
LINE = re.compile(r"(?P<indent> *)(?P<key>\w+): *(?P<value>.*?)(?:  # (?P<meaning>.*))?")


def table(rows):
    lines = [
        f"| `{name}`{mark} | {f'`{default}`' if default else ''} | {meaning} |" for name, mark, default, meaning in rows
    ]
    return "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *lines])


def row(name: str, key: Key, command: str):
    kept = name in PROJECT_KEYS and name.partition(".")[0] in REMEMBERED and (name, command) not in OWN_FILES
    mark = " •" if kept else ""
    return name, mark, "" if key.default is None else as_typed(key.default), key.meaning


def command_sections():
    """A key that several commands share stands once, under all their names."""
    owners = {}
    for command, settings in COMMANDS.items():
        for name, key in settings.known_keys().items():
            owners.setdefault(row(name, key, command), []).append(f"`{command}`")
    sections = {}
    for each, commands in owners.items():
        sections.setdefault(tuple(commands), []).append(each)
    for commands, rows in sorted(sections.items(), key=lambda section: -len(section[0])):
        yield f"## {'Every command' if len(commands) == len(COMMANDS) else ', '.join(commands)}\n\n{table(rows)}"


def preset_sections():
    """The keys of a preset are those with a comment at the end of their line."""
    for group in GROUPS:
        for path in sorted(CONF.glob(f"{group}/*.yaml")):
            rows, section = [], ""
            for line in filter(None, map(LINE.fullmatch, path.read_text().splitlines())):
                section = section if line["indent"] else line["key"]
                name = f"{group}.{section}.{line['key']}" if line["indent"] else f"{group}.{section}"
                if line["meaning"] and not line["key"].startswith("_"):
                    rows.append((name, "", "" if line["value"] in ("null", "???") else line["value"], line["meaning"]))
            if rows:
                yield f"## `{group}={path.stem}`, and presets built on it\n\n{table(rows)}"


def page():
    return "\n\n".join([INTRODUCTION, *command_sections(), *preset_sections()]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("keys.md").write_text(page())
