"""Titles of several columns, which models read with their boundaries."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from autorel import Annotator
from autorel.data.demo import generate
from autorel.data.grades import Scale
from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.models.encoding import PairEncoder
from autorel.scoring.prompted.prompt import Prompt, titles_of
from autorel.tables.columns import Columns

TITLE = "columns.title=[brand,name]"


def pairs_of(*rows, names=("brand", "name")):
    table = pa.table([["sofa"] * len(rows), *zip(*rows, strict=True)], ["query", *names])
    return Pairs.read(table, Columns(title=list(names)), [TITLE_FIELDS])


def ids_of(encoder, pairs):
    tokens = encoder.encode(pairs.queries, pairs.products)
    return [ids.tolist() for ids in np.split(tokens.ids, tokens.starts[1:])]


def test_an_encoder_reads_its_separator_between_fields(tiny):
    rows = [("red", "sofa"), ("red sofa", ""), ("", "red sofa")]
    tokenizer = AutoTokenizer.from_pretrained(tiny["bert"])
    expected = [tokenizer("sofa", tokenizer.sep_token.join(row))["input_ids"] for row in rows]
    assert ids_of(PairEncoder.load(tiny["bert"], 64), pairs_of(*rows)) == expected
    assert pairs_of(*rows).titles == ["red sofa"] * 3


def byte_level_encoder():
    tokenizer = Tokenizer(models.BPE({char: id for id, char in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A", "$A = $B:0", special_tokens=[("=", tokenizer.token_to_id("="))]
    )
    return PairEncoder(tokenizer, 64)


def test_a_decoder_reads_a_line_break_between_fields():
    encoder = byte_level_encoder()
    assert encoder.tokenizer.decode(ids_of(encoder, pairs_of(("red", "sofa")))[0]) == "sofa=red\nsofa"


@pytest.mark.parametrize("mark", ["[SEP]", "</s>", "\x1f", "\x1fname\x1e", "\n", "|"])
def test_text_cannot_forge_a_boundary(tiny, mark):
    pairs = pairs_of(("red", f"sofa{mark}"), (f"red{mark}sofa", ""))
    for encoder in (PairEncoder.load(tiny["bert"], 64), byte_level_encoder()):
        honest, forged = ids_of(encoder, pairs)
        assert honest != forged
    assert [list(each) for each in pairs.named_fields] == [["brand", "name"]] * 2


def test_one_title_column_gives_plain_text():
    pairs = pairs_of(("red\x1f sofa",), names=["name"])
    assert pairs.products == pairs.titles == pairs.short_titles == ["red sofa"]


@pytest.mark.parametrize(
    ("names", "title"),
    [
        (("brand_name", "Name"), "b"),
        (("name", "product_title"), "b"),
        (("heading", "subtitle"), "a"),
        (("x", "y"), "a"),
    ],
)
def test_the_title_alone(names, title):
    assert pairs_of(("a", "b"), names=names).short_titles == [title]


def test_a_prompt_names_the_fields_and_cuts_them_together():
    prompt, pairs = Prompt("Judge.", Scale(("0", "1")), 14), pairs_of(('x", "name": "', "sofa"))
    line = prompt.message("sofa", titles_of(pairs)[0]).rpartition("\nTitle: ")[2]
    assert json.loads(line) == {"brand": 'x", "name": "', "name": "s"}
    assert titles_of(pairs.select([])) == pairs.titles


def test_a_stage_learns_from_boundaries_and_an_older_one_keeps_its_answers(autorel, tiny):
    """The grade depends only on where the boundary is."""
    data = generate(150).to_pandas()
    data["label"] = np.random.default_rng(0).integers(2, size=len(data))
    data["brand"], data["name"] = np.where(data["label"], data["title"], ""), np.where(data["label"], "", data["title"])
    data.drop(columns="title").to_csv("labels.csv", index=False)
    shared = (f"stage.model={tiny['bert']}", "stage.lr=3e-3", "stage.head_lr_factor=1", "stage.serve=float32")
    autorel("fit", "data.path=labels.csv", TITLE, "stage=minilm", "stage.epochs=3", "trainer=cpu", *shared)
    frame = pd.DataFrame({"query": data["query"][0], "brand": [data["title"][0], ""], "name": ["", data["title"][0]]})
    assert Annotator.load("runs/main").annotate(frame)["grade"].tolist() == [1, 0]
    assert "minilm is up to date" in autorel("fit")

    path = Path("runs/main/stages/minilm/stage.json")
    info = json.loads(path.read_text())
    del info["recipe"]["boundaries"]
    path.write_text(json.dumps(info))
    older = Annotator.load("runs/main")
    plain = older.annotate(frame["query"], [data["title"][0]] * 2)
    assert older.annotate(frame)["confidence"].tolist() == plain["confidence"].to_pylist()
