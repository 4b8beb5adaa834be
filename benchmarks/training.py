"""Training speed against CrossEncoderTrainer: the same model, rows, batch size and epochs.

python benchmarks/training.py DATA/esci_us.parquet

autorel's time includes loading the model, validating and saving checkpoints; the peer's is `train()` alone.
With `--rounds`, all take turns, each round with another seed.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments

from autorel.cli.commands import run_command
from autorel.console import format_table
from autorel.data.labels import to_labelled
from autorel.data.scores import stage_probabilities
from autorel.settings.values import parse_arguments
from autorel.store.documents import load_table
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns
from autorel.tables.reading import read_table
from autorel.training.rows import split_validation


def peer(recipe, train, test, folder, bf16, seed):
    torch.manual_seed(seed)
    model = CrossEncoder(
        recipe["model"],
        num_labels=train.targets.shape[1],
        max_length=128,
        model_kwargs={"ignore_mismatched_sizes": True},
    )
    settings = CrossEncoderTrainingArguments(
        folder,
        num_train_epochs=recipe["epochs"],
        per_device_train_batch_size=recipe["batch_size"],
        learning_rate=recipe["lr"],
        warmup_steps=recipe["warmup"],
        bf16=bf16,
        seed=seed,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_dict(train.table.select(["query", "title", "label"]).take(train.rows).to_pydict())
    trainer, began = CrossEncoderTrainer(model, settings, rows), time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    grades = model.predict(list(zip(test["query"].to_pylist(), test["title"].to_pylist(), strict=True))).argmax(1)
    return seconds, np.mean(grades == test["label"].to_numpy())


def one_round(arguments, folder, seed):
    keys = [f"data.path={arguments.data}", f"workdir={folder}", "stage=minilm", f"stage.epochs={arguments.epochs}"]
    run_command("train", parse_arguments([*keys, f"seed={seed}", *arguments.keys]))
    stage = Workdir(Path(folder)).stage("minilm")
    scores = load_table(stage.scores)
    test = scores.filter(scores["split"].to_numpy() == "test")
    accuracy = np.mean(stage_probabilities(test, "minilm", len(stage.scale)).argmax(1) == test["label"].to_numpy())
    train, _ = split_validation(to_labelled(read_table(arguments.data, []), Columns(), None, [], arguments.data))
    results = {"autorel": (stage.info.training_seconds, accuracy)}
    for precision in arguments.precisions:
        results[f"peer, {precision}"] = peer(stage.info.recipe, train, test, folder, precision == "bf16", seed)
    return {name: (len(train) * arguments.epochs / seconds, right) for name, (seconds, right) in results.items()}


def main(arguments, folder):
    rounds = [one_round(arguments, f"{folder}/{seed}", seed) for seed in range(arguments.rounds)]
    rows = []
    for name in rounds[0]:
        rates, rights = np.transpose([each[name] for each in rounds])
        ratios = [each["autorel"][0] / each[name][0] for each in rounds]
        spread = f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, np.median(rates), spread, rights.mean()])
    print(format_table(["", "pairs a second", "autorel's ratio", "test accuracy"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("keys", nargs="*", help="further keys for autorel train")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--precisions", nargs="+", default=["float32", "bf16"])
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
