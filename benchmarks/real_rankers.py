"""Rankers that learn from no label, scored once on the held-out queries of a labelled data set."""

from pathlib import Path

import numpy as np
import pandas as pd
from rankers import rankers as lexical_rankers

MIN_PRODUCTS = 15
DENSE, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def ranked_pairs(data: Path, cache: Path) -> pd.DataFrame:
    """The calibration and test pairs of queries that have enough of them, with a column of scores for each ranker."""
    path = cache / f"{data.stem}.parquet"
    if not path.exists():
        pairs = pd.read_parquet(data, columns=["query_id", "query", "product_id", "title", "label", "split"])
        pairs = pairs[pairs["split"] != "train"].rename_axis("row").reset_index()
        pairs = pairs[pairs.groupby("query_id")["query"].transform("size") >= MIN_PRODUCTS]
        queries, titles = pairs["query"].tolist(), pairs["title"].tolist()
        pairs["random"] = np.random.default_rng(0).random(len(pairs))
        pairs["bm25"] = lexical_rankers(queries, titles)["bm25"]
        pairs["dense"] = (_run(DENSE, queries) * _run(DENSE, titles)).sum(1)
        pairs["backbone"] = _run(CROSS_ENCODER, list(zip(queries, titles, strict=True)))[:, 0]
        cache.mkdir(parents=True, exist_ok=True)
        pairs.to_parquet(path)
    return pd.read_parquet(path)


def _run(name: str, texts: list) -> np.ndarray:
    """The cross-encoder's score for each pair of texts, or the dense model's unit vector for each text."""
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = (AutoModel if name == DENSE else AutoModelForSequenceClassification).from_pretrained(name)
    distinct, outputs = sorted(set(texts), key=lambda text: len(str(text))), {}
    for start in range(0, len(distinct), 64):
        batch = distinct[start : start + 64]
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt")
        with torch.inference_mode():
            output = model(**tokens)[0]
        if name == DENSE:
            output = torch.nn.functional.normalize((output * tokens["attention_mask"][..., None]).sum(1))
        outputs.update(zip(batch, output.numpy(), strict=True))
    return np.stack([outputs[text] for text in texts])
