"""The official files of Amazon's Shopping Queries (ESCI) and Wayfair's WANDS."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autorel.console import say
from autorel.data.grades import ESCI
from autorel.errors import AutorelError
from autorel.tables.reading import read_table
from autorel.tables.text import query_hashes

ESCI_URL = (
    "https://media.githubusercontent.com/media/amazon-science/esci-data/"
    "7916cdf6ab75a462e77f20ab40428a10923998d5/shopping_queries_dataset/"
)
ESCI_SHA256 = {
    "shopping_queries_dataset_examples.parquet": "4a735b693b4a424a6fc67f5be6e4c811495c488bbf66d02a602d308b2744263a",
    "shopping_queries_dataset_products.parquet": "25124442d064d64b26f74082d6fa09438d679efc0c183cf28d19064a2b65a265",
}
WANDS_URL = "https://raw.githubusercontent.com/wayfair/WANDS/3b74dcf4ba29ab8ff3e6a50b5b09fc627cb882b5/dataset/"
WANDS_SHA256 = {
    "label.csv": "c11fe81ad62f17f56f316b0ec9630ebe8fbe1393578cb0ca4f05c17253a180ef",
    "query.csv": "63b61660560fecc33ec490804c7e2b81402ee3e7c31a9cbb5e03736639f68e95",
    "product.csv": "d993926254572e6eba96c8fd87cc549a17fb91ad3748308036eee4cf92b10ac6",
}


def read_esci(folder: str | None, locale: str | None) -> pa.Table:
    """ESCI's pairs with its official train and test split, for one locale or all."""
    examples_path, products_path = _files(folder, ESCI_URL, ESCI_SHA256)
    only = [("product_locale", "=", locale)] if locale else None
    keys = ["product_locale", "product_id"]
    examples = pq.read_table(examples_path, columns=[*keys, "query", "query_id", "esci_label", "split"], filters=only)
    if not len(examples):
        raise AutorelError(f"ESCI has no pairs for data.locale={locale}. Use us, es, jp, or null for all.")
    products = pq.read_table(
        products_path, columns=[*keys, "product_title", "product_brand", "product_color"], filters=only
    )
    table = _joined(examples, products, keys)

    hashes, is_test = query_hashes(table["query"].to_pylist()), pc.equal(table["split"], "test").to_numpy()
    if (leaked := ~is_test & np.isin(hashes, hashes[is_test])).any():
        say(f"Left out {leaked.sum():,} of ESCI's training pairs, whose query text is also in its test set.")
        table = table.filter(~leaked)
    letters = pa.array([name[0] for name in ESCI])
    return pa.table(
        {
            **{name: table[name] for name in ("query_id", "query", "split")},
            # One id can name different listings in two locales.
            "product_id": pc.binary_join_element_wise(*(table[key].cast(pa.string()) for key in keys), ":"),
            **{name: table[f"product_{name}"] for name in ("title", "brand", "color")},
            "label": pa.array(ESCI).take(pc.index_in(table["esci_label"].cast(pa.string()), letters)),
        }
    )


def read_wands(folder: str | None) -> pa.Table:
    wanted = (["query_id", "product_id", "label"], ["query_id", "query"], ["product_id", "product_name"])
    labels, queries, products = (
        read_table(str(path), [{name: ""} for name in names]).select(names)
        for path, names in zip(_files(folder, WANDS_URL, WANDS_SHA256), wanted, strict=True)
    )
    table = _joined(_joined(labels, queries, ["query_id"]), products, ["product_id"])
    return table.rename_columns({"product_name": "title"})


def _joined(left: pa.Table, right: pa.Table, keys: list[str]) -> pa.Table:
    """A left join that keeps the order of the rows, which Arrow's own does not."""
    numbered = left.append_column("row", pa.array(np.arange(len(left))))
    return numbered.join(right, keys, join_type="left outer").sort_by("row").drop_columns("row")


def _files(folder: str | None, url: str, checksums: dict[str, str]) -> list[Path]:
    """The files that ``checksums`` names, from anywhere under ``folder``, or else downloaded."""
    if folder is None:
        return [_download(url, name, checksum) for name, checksum in checksums.items()]
    paths = []
    for name in checksums:
        if (path := min(Path(folder).rglob(name), default=None)) is None:
            raise AutorelError(f"There is no {name} under {folder}. Leave data.path out to download it.")
        paths.append(path)
    return paths


def _download(url: str, name: str, checksum: str) -> Path:
    import pooch

    try:
        cache = pooch.os_cache("autorel")
        return Path(pooch.retrieve(url + name, f"sha256:{checksum}", f"{checksum[:8]}-{name}", cache, progressbar=True))
    except (OSError, ValueError) as error:
        raise AutorelError(
            f"Could not download {url}{name}: {error} Fetch the files yourself, and name their folder with data.path."
        ) from error
