"""What the settings of all commands share. This package imports no heavy library, so that ``--help`` is instant."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    TypedDict,
    get_args,
    get_origin,
    is_typeddict,
)

from msgspec import Meta

from autorel.bounds import Amount, Count
from autorel.errors import AutorelError, suggest
from autorel.settings.values import checked


class DataFrame(Protocol):
    """A pandas, Polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Table = str | PathLike | DataFrame
Tables = Table | Sequence[Table] | Mapping[str, Table] | None
"""Files, folders, globs, URLs or data frames: one, a list, or a dict that names them."""
Preset = str | Mapping[str, Any] | None
"""The name of a file in ``conf/``, or a dict of its keys to change, in which ``"preset"`` can name the file."""
if TYPE_CHECKING:
    Location = str | PathLike
    Data = Tables | Preset
else:  # At run time, paths have become text before they are checked.
    Location, Data = str, Preset


Names = Annotated[list[str], Meta(min_length=1)]
Device = Literal["auto", "cpu", "gpu"]
Verbatim = Annotated[bool, "Do not guard the CSV and TSV cells that a spreadsheet would run as formulas."]


class Key(NamedTuple):
    kind: Any
    meaning: str
    default: Any = None

    @property
    def is_text(self) -> bool:
        """Whether brackets in its value are part of a name, and not a list."""
        return getattr(self.kind, "__origin__", None) in (str, str | None)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """``given`` has the dotted keys that the caller gave, and ``chosen`` also those that an experiment set."""

    command: ClassVar[str]
    workdir: Annotated[Location, "The work directory."] = "runs/main"
    given: dict[str, Any] = field(init=False, repr=False)
    chosen: dict[str, Any] = field(init=False, repr=False)

    @classmethod
    def known_keys(cls) -> dict[str, Key]:
        """Every key by its dotted name. The keys inside a preset depend on the preset, and are not listed."""
        found = {}
        for each in filter(lambda each: each.init, fields(cls)):
            kind, *notes = get_args(each.type) if get_origin(each.type) is Annotated else (each.type,)
            if is_typeddict(kind):
                for name, inner in kind.__annotations__.items():
                    found[f"{each.name}.{name}"] = Key(inner, inner.__metadata__[-1])
            else:
                found[each.name] = Key(kind if kind in (Tables, Preset) else each.type, notes[-1], each.default)
        own = inspect.get_annotations(cls)  # The command's own keys come first.
        return dict(sorted(found.items(), key=lambda item: item[0].partition(".")[0] not in own))

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], experiment: Mapping[str, Any] | None = None) -> Self:
        """Check the caller's keys, which may be dotted or nested, and lay them over an experiment's."""
        known, given = cls.known_keys(), cls.flat(keys)
        chosen = {key: value for key, value in (experiment or {}).items() if within(key, known)} | given
        values: dict[str, Any] = {}
        for key, value in chosen.items():
            section, dot, inner = key.partition(".")
            if section in known and known[section].kind is Preset:
                names_preset = not dot and key != "data"  # data= may also be files or data frames.
                value = checked(key, value, str | None) if names_preset else value
                values.setdefault(section, {})[inner or "preset"] = value
            elif key not in known:
                hint = suggest(key, known)
                raise AutorelError(f"{cls.command} has no key {key}.{hint} See autorel {cls.command} --help.")
            elif dot:
                values.setdefault(section, {})[inner] = checked(key, value, known[key].kind)
            else:
                values[key] = value if known[key].kind is Tables else checked(key, value, known[key].kind)
        settings = cls(**values)
        vars(settings).update(given=given, chosen=chosen)
        return settings

    @classmethod
    def flat(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Nested keys as dotted ones. A dict that names tables stays whole."""
        tables = [name for name, key in cls.known_keys().items() if key.kind is Tables]
        flat = {key.removesuffix(".preset"): value for key, value in flatten(keys, leaves=tables)}
        return {key: value for key, value in flat.items() if key != "data" or value is not None}

    def sets(self, *sections: str) -> bool:
        """Whether the caller or an experiment set any key of these sections."""
        return any(within(key, sections) for key in self.chosen)

    def refuse(self, sections: Iterable[str], reason: str) -> None:
        """Raise an error if the caller gave a value to any key of these sections."""
        sections = list(sections)
        for key, value in self.given.items():
            if value is not None and within(key, sections):
                raise AutorelError(f"{key} would have no effect {reason}. Leave it out.")

    def require(self, key: str, example: str) -> Any:
        value = getattr(self, key)
        if value is None or (isinstance(value, str | list | dict) and not value):
            raise AutorelError(f"{self.command} needs {key}=, as in {key}={example}.")
        return value


def within(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of the sections or lies inside one, as ``stage.lr`` does in ``stage``."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def flatten(values: Mapping[str, Any], prefix: str = "", leaves: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and key not in leaves:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class ColumnKeys(TypedDict, total=False):
    query: Annotated[str, "The column with the query's text, if it is not `query`."]
    title: Annotated[str | Names, "The column with the product's text, if it is not `title`, or a list of them."]
    label: Annotated[str | Names, "The column with people's grades, if it is not `label`, or one for each rater."]
    query_id: Annotated[str, "The column with the query's id, if it is not `query_id`."]
    product_id: Annotated[str, "The column with the product's id, if it is not `product_id`."]


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    """The keys of every command that reads the user's tables. The work directory supplies those not given."""

    columns: ColumnKeys = field(default_factory=lambda: ColumnKeys())
    grades: Annotated[list[str] | None, "The grades, from worst to best."] = None
    ignore: Annotated[list[str] | None, "Labels to leave out, such as `[Unsure]`."] = None
    encoding: Annotated[str, "The encoding of text files."] = "utf-8"


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings(Settings):
    """The keys of the commands that label pairs with a cascade."""

    device: Annotated[Device, "Where the stages run: `auto`, `cpu` or `gpu`."] = "auto"
    workers: Annotated[Count | None, "How many cores or GPUs to use; by default, all."] = None
    max_dollars: Annotated[Amount | None, "A spending cap that replaces a paid stage's own."] = None
