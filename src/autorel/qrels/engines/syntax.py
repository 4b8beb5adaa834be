"""Escaping a query where an engine would read operators in it. Each engine has a `template.Syntax` here."""

import re
from functools import partial

from autorel.errors import AutorelError
from autorel.qrels.engines.template import Escape, Place

OPERATORS = r"(?<!\S)(?:AND|OR|NOT)(?!\S)"
SCRIPT = re.compile(r"(^|[._])script(\.source)?$")
"""The end of the path to a script's code, such as ``script.source`` or ``map_script``."""
SOLR_LITERAL_PARSERS = ("field", "term", "terms", "prefix", "raw", "knn_text_to_vector")


def _backslashed(pattern: str) -> Escape:
    return partial(re.compile(pattern).sub, r"\\\g<0>")


lucene = _backslashed(rf'[-+=&|!(){{}}\[\]^"~*?:;\\/]|{OPERATORS}')
ESCAPES = {
    "simple_query_string": _backslashed(r'[-+|"*()~\\]'),
    "wildcard": _backslashed(r"[*?\\]"),
    "regexp": _backslashed(r'[.?+*|{}\[\]()"\\#@&<>~]'),
}


def _lower_operators(query: str) -> str:
    return re.sub(OPERATORS, lambda found: found[0].lower(), query)


def _without_ranges(query: str) -> str:
    """``query_string`` reads a leading < or > as a range even after a backslash."""
    return query.replace("<", " ").replace(">", " ")


def _dismax(query: str) -> str:
    """This parser takes a backslash for text, so its few operators are removed."""
    return _without_macros(_lower_operators(re.sub(r'"|&&|\|\||(?<![^\s"])[-+]+|[-+]{2,}|[-+](?!\S)', " ", query)))


def _without_macros(query: str) -> str:
    """Solr replaces ``${name}`` anywhere in a request, and has no escape for it."""
    return query.replace("${", "$ {")


def plain(place: Place, before: str) -> Escape:
    return str


def opensearch(place: Place, before: str) -> Escape:
    keys = [key for key, _ in place]
    if SCRIPT.search(".".join(keys)):
        raise AutorelError("In a script's source, {{query}} would run as code. Pass it in the script's params.")
    if keys[-2:] == ["kql", "query"]:
        raise AutorelError("autorel cannot escape {{query}} for kql. Use match, or {{raw_query}} to send it as it is.")
    if keys[-2:] == ["query_string", "query"]:
        escape = _lower_operators if place[-1][1].get("escape") in (True, "true") else lucene
        return lambda query: escape(_without_ranges(query))
    if keys[-2:] == ["simple_query_string", "query"]:
        return ESCAPES["simple_query_string"]
    for kind in ("wildcard", "regexp"):  # As {"wildcard": {field: text}} or {"wildcard": {field: {"value": text}}}.
        if keys[-2:-1] == [kind] or (keys[-3:-2] == [kind] and keys[-1] in ("value", kind)):
            return ESCAPES[kind]
    return str


def solr(place: Place, before: str) -> Escape:
    if re.search(r"\{![^}]*$", before):
        raise AutorelError(
            "Inside Solr's {!…}, {{query}} could end the block. Write v=$text there, and "
            '"params": {"text": "{{query}}"}.'
        )
    (key, _), root = place[-1], place[0][1]
    params = root.get("params", {})
    # The parser is named in {!name …} before the query or where it is used as v=$key, by its object, or by defType.
    used = re.search(rf"\{{!(?:type=)?(\w+)[^}}]*\bv=\${re.escape(key)}\b", str(root))
    if named := re.match(r"\{!(?:type=)?(\w+)", before) or used:
        parser = named[1]
    elif key in ("query", "v") and len(place) > 1:
        parser = place[-2][0]
    else:
        parser = params.get("defType") if key in ("query", "q") else None
    if parser in SOLR_LITERAL_PARSERS:
        return _without_macros
    return {"dismax": _dismax, "simple": _solr_simple}.get(str(parser), lucene)


def _solr_simple(query: str) -> str:
    return ESCAPES["simple_query_string"](_without_macros(query))
