"""Text and other columns joined by id, with ``queries=`` and ``products=``."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from autorel import AutorelError
from autorel.data.demo import GRADES, generate
from autorel.data.kept_columns import kept_column
from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.project import DATA_FIELDS, Project
from autorel.qrels.catalogue import Catalogue
from autorel.qrels.inputs import PRODUCT, QUERY, read_input
from autorel.qrels.lookups import Lookups, title_fields
from autorel.settings.project import FitSettings
from autorel.tables.columns import Columns
from autorel.tables.files import find_files

CORE = ["query", "title", "label", "split"]


@pytest.fixture
def demo():
    whole = generate(100).to_pandas()
    whole["product_id"] = [f"{code:05}" for code in whole["title"].factorize()[0]]
    queries = whole[["query_id", "query"]].drop_duplicates()
    queries = queries.assign(words=queries["query"].str.split().str.len())
    return whole, queries, whole[["product_id", "title"]].drop_duplicates()[::-1]


def read(**keys):
    project = Project(FitSettings.from_keys({"workdir": "work", **keys}))
    dataset = Dataset(project)
    dataset.keep()
    project.remember(DATA_FIELDS)
    return dataset.labelled


def joined(table, products, columns=Columns()):  # noqa: B008
    lookups = Lookups({PRODUCT: products}, {}, columns, "utf-8")
    return lookups.join(pa.table({"query": ["q"] * len(next(iter(table.values()))), **table}), "f").to_pydict()


@pytest.mark.parametrize("form", ["frames", "files", "qrels"])
def test_joined_labels_equal_the_whole_table_and_are_remembered(demo, form):
    whole, queries, products = demo
    expected = read(data=whole, grades=list(GRADES), workdir="other").table.select(CORE)
    ids = whole[["query_id", "product_id", "label"]]
    ids.to_csv(data := "labels.csv", index=False)
    if form == "qrels":
        lines = [f"{query} 0 {product} {GRADES.index(str(label))}\n" for query, product, label in ids.to_numpy()]
        Path(data := "labels.qrels").write_text("".join(lines))
    if form != "frames":
        queries.to_csv("queries.csv", index=False)
        products.to_parquet("products.parquet")
        queries, products = "queries.csv", "products.parquet"
    labelled = read(data=data, queries=queries, products=products, grades=list(GRADES))
    assert labelled.table.select(CORE).equals(expected)
    test = labelled.rows("test")
    assert kept_column(test, "words") == [str(len(query.split())) for query in test["query"].to_pylist()]
    assert read().table.equals(labelled.table)
    Path("products.parquet").unlink(missing_ok=True)
    assert read().table.select(CORE).equals(expected)


def test_qrels_without_text_say_what_to_give(demo):
    Path("labels.qrels").write_text("1 0 a 1\n")
    with pytest.raises(AutorelError, match=r"has only ids\. Give their text with products=FILE"):
        read(data="labels.qrels", queries=demo[1])


def test_a_table_keeps_its_own_text_and_takes_none_from_other_rows(capsys):
    products = pa.table({"product_id": [1.0, 2.0, None], "title": ["one", "two", "none"], "size": [10, 20, 30]})
    table = {"product_id": [" 1", "2", "3", "3", ""], "title": ["mine", "", "three", None, ""]}
    made = joined(table, products)
    assert made["title"] == ["mine", "two", "three", None, None]
    assert made["size"] == [10, 20, None, None, None]
    assert "no text for some ids, such as the product_id '3'" in capsys.readouterr().out


def test_an_id_with_two_titles_goes_by_locale_or_is_an_error():
    products = pa.table({"product_id": ["a", "a"], "locale": ["es", "us"], "title": ["Mesa", "Desk"], "price": [1, 2]})
    made = joined({"product_id": ["a", "a"], "query": ["x", "y"], "locale": ["us", "es"]}, products)
    assert (made["title"], made["price"]) == (["Desk", "Mesa"], [2, 1])
    with pytest.raises(AutorelError, match="has two titles, 'Mesa' and 'Desk'"):
        joined({"product_id": ["a"]}, products)


def test_graded_pairs_lend_only_their_own_text():
    graded = {"query_id": [1, 2], "query": ["a", "b"], "product_id": [1, 2], "title": ["A", "B"], "label": [0, 1]}
    lookups = Lookups({QUERY: pa.table(graded), PRODUCT: pa.table(graded)}, {}, Columns(), "utf-8")
    ids = {"query_id": [1, 3, 1], "product_id": [2, 1, 3]}
    assert lookups.join(pa.table(ids), "f").to_pydict() == ids | {"query": ["a", None, "a"], "title": ["B", "A", None]}


def test_several_lookups_and_the_users_column_names():
    first, second = pa.table({"sku": ["a"], "title": ["A"]}), pa.table({"product_id": ["b"], "Name": ["B"]})
    made = joined({"sku": ["b", "a", "c"]}, [first, second], Columns(title="name", product_id="sku"))
    assert [made[name] for name in made if name.lower() == "name"] == [["B", "A", None]]


def test_a_remembered_table_is_read_only_for_ids_without_text():
    lookups = Lookups({}, {PRODUCT: "gone.csv", QUERY: "gone.csv"}, Columns(), "utf-8")
    frame = pd.DataFrame({"query": ["q"], "product_id": ["a"], "title": ["t"]})
    assert lookups.join_frame(frame) is frame
    with pytest.raises(AutorelError, match=r"gone\.csv"):
        lookups.join_frame(frame.drop(columns="title"))


def test_a_comparison_finds_each_products_title_fields():
    columns = Columns(title=["brand", "name"])
    products = pa.table({"product_id": ["a", "b"], "brand": ["Apple", "Apple Juice"], "name": ["Juice", None]})
    run = pa.table({"query": ["q"] * 3, "product_id": ["b", "c", "a"]})
    run, products = (
        read_input(find_files(table)[0], columns, "utf-8", content)
        for table, content in ((run, "runs"), (products, "products"))
    )
    catalogue = Catalogue([run], products=[products])
    queries, titles = catalogue.texts(pairs := catalogue.pairs(run))
    found = Pairs(queries, titles, {TITLE_FIELDS: title_fields(catalogue, pairs, titles)})
    assert found.named_fields == [{"brand": "Apple Juice", "name": ""}, {}, {"brand": "Apple", "name": "Juice"}]
