"""One-file pages: templates that escape everything, and charts as inline SVG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#1f5fa8", "#d2691e", "#7a7f87"
STYLE: Any = {
    "svg.fonttype": "none",  # The browser's fonts cover every script.
    "svg.hashsalt": "autorel",
    "text.parse_math": False,  # "$5 to $10" is text.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def style() -> Iterator[None]:
    """Make and draw figures inside this."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def svg(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def render(template: str, **context: Any) -> str:
    environment = Environment(loader=PackageLoader("autorel.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "percent": lambda share: f"{share:.1%}",
        "points": lambda share: f"{100 * share:+.1f}",
        "count": lambda number: f"{number:,}",
        "figure": lambda number: f"{number:.3f}",
    }
    return environment.get_template(template).render(context)
