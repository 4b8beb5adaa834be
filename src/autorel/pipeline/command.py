"""What makes a function a command: its settings as keyword arguments, and a result that displays well."""

import html
import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

import msgspec

from autorel.pipeline.presets import experiment_keys
from autorel.settings.base import Settings

if TYPE_CHECKING:
    import pyarrow as pa


class Result(dict[str, Any]):
    """A command's figures, as a dict. It prints as a summary, and a notebook shows its report.

    Attributes
    ----------
    summary : str
        What the command line prints.
    tables : dict of pyarrow.Table
        The details, named as their files are, without the extension.
    exit_status : int
        The command line's exit status.
    """

    def __init__(
        self,
        figures: object,
        summary: str,
        page: str | None = None,
        tables: Mapping[str, "pa.Table"] | None = None,
        exit_status: int = 0,
    ) -> None:
        super().__init__(msgspec.json.decode(msgspec.json.encode(figures)))
        self.summary, self._page, self.tables, self.exit_status = summary, page, dict(tables or {}), exit_status

    def __str__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        if self._page is None:
            return f"<pre>{html.escape(self.summary)}</pre>"
        # A frame keeps the page's style sheet away from the notebook's.
        return f'<iframe sandbox srcdoc="{html.escape(self._page)}" style="width:100%;height:40rem;border:0"></iframe>'


def command[**P, S: Settings, R](settings_class: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Let a function of one settings struct be called with that struct's fields, which are checked first."""
    struct: Any = settings_class
    signature = inspect.signature(struct)

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        @wraps(function)
        def call(*arguments: P.args, **keys: P.kwargs) -> R:
            named = {**signature.bind_partial(*arguments).arguments, **keys}
            return function(struct.from_keys(named, experiment_keys(struct.flat(named))))

        # For help() and notebooks. Editors read the signature from the struct itself.
        parameters = "".join(f"\n{name}\n    {key.meaning}" for name, key in struct.known_keys().items())
        summary, returns, rest = (inspect.getdoc(function) or "").partition("Returns\n")
        call.__doc__ = f"{summary}Parameters\n----------{parameters}\n\n{returns}{rest}"
        plain = [  # The types without their Annotated notes.
            each.replace(annotation=getattr(each.annotation, "__origin__", each.annotation))
            for each in signature.parameters.values()
        ]
        vars(call)["__signature__"] = inspect.signature(function).replace(parameters=plain)
        return call

    return decorate
