"""Labelling speed against sentence-transformers' CrossEncoder, on the same weights, text and cores.

python benchmarks/labelling.py WORKDIR STAGE DATA/esci_us.parquet --peer PYTHON...
python benchmarks/labelling.py WORKDIR cascade DATA/esci_us.parquet --peer PYTHON... --quick

With `cascade`, the cascade in use labels real test pairs, against its dearest stage alone and the peer on that stage.

Each back end runs in the first of the given Pythons that can load it (`make peers` builds two), with the batch size
that suits it best. All take turns on small inputs; the fastest `--finalists` also take the large one.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pairs import Pairs, RealPairs

from autorel.console import format_table, say
from autorel.store.workdir import Workdir

CONTESTANT = Path(__file__).with_name("contestant.py")
BACKENDS = {
    "cpu": ["torch", "torch-bf16", "onnx", "onnx-int8", "openvino", "openvino-int8"],
    "gpu": ["torch", "torch-bf16", "torch-fp16"],
}
QUICK_BACKENDS = ["onnx-int8", "openvino", "openvino-int8"]
"""The peer's fastest on a CPU."""
QUICK_PAIRS = {"short": 2500, "long": 800}
EXPORTED = 75
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every start would compile its imports again.


class Contestant:
    def __init__(self, name, command, log):
        self.name, self.command, self.batch_size = name, command, 32
        while True:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
            if line := self.process.stdout.readline():
                self.version = json.loads(line)
                return
            if self.process.wait() != EXPORTED:
                raise ChildProcessError

    def label(self, pairs):
        print(json.dumps([*pairs, self.batch_size]), file=self.process.stdin, flush=True)
        seconds, self.grades, self.megabytes = json.loads(self.process.stdout.readline())
        return seconds

    def label_file(self, folder):
        source, output = folder / "in.parquet", folder / "out.parquet"
        command = [*self.command, source, output, str(self.batch_size)]
        if self.command[2] == "autorel":
            keys = [f"workdir={self.command[3]}", f"device={self.command[4]}", f"input={source}", f"output={output}"]
            command = [sys.executable, "-m", "autorel", "annotate", *keys]
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began


def prepare(arguments, folder):
    """A cascade of one stage alone, and its weights as a plain model for the peer."""
    import torch

    from autorel.models.pretrained import load_saved

    if (name := arguments.stage) == "cascade":
        name = max(Workdir(Path(arguments.workdir)).cascade().stages, key=lambda ref: ref.cost).name
    shutil.rmtree(folder / "work", ignore_errors=True)
    shutil.copytree(arguments.workdir, folder / "work")
    keys = [f"workdir={folder / 'work'}", f"stages=[{name}]", "costs=[1]", f"device={arguments.device}"]
    subprocess.run([sys.executable, "-m", "autorel", "cascade", *keys], check=True, capture_output=True)
    stage = Workdir(folder / "work").stage(name)
    peer = folder / stage.info.fingerprint
    if not peer.exists():
        model = load_saved(stage.model, len(stage.scale), torch.float32, torch.device("cpu"))
        model.save_pretrained(peer / "plain")
        shutil.copy(stage.model / "tokenizer.json", peer / "plain")
        settings = (stage.model / "tokenizer_config.json").read_text()
        (peer / "plain/tokenizer_config.json").write_text(
            settings.replace("TokenizersBackend", "PreTrainedTokenizerFast")
        )
        if rope := getattr(model.config, "rope_parameters", None):  # Where transformers 4 looks for it.
            config = peer / "plain/config.json"
            config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": rope["rope_theta"]}))
        (peer / "sample").mkdir()
        texts = [f"{row['query']} {row['title']}" for row in pq.read_table(stage.probe).to_pylist()]
        pq.write_table(pa.table({"text": texts}), peer / "sample/train.parquet")
    return peer / "plain", pq.read_table(stage.scores).filter(pa.compute.field("split") == "test")


def enter(arguments, folder, plain):
    log, peers = (folder / "log").open("w"), []
    for backend in arguments.backends or (
        QUICK_BACKENDS if arguments.quick and arguments.device == "cpu" else BACKENDS[arguments.device]
    ):
        for python in arguments.peer:
            try:
                peers.append(Contestant(backend, [python, CONTESTANT, backend, plain, arguments.device], log))
                break
            except ChildProcessError:
                continue
        else:
            say(f"No given Python could load the {backend} back end; see {log.name}.")
    workdirs = {"autorel": folder / "work"}
    if arguments.stage == "cascade":
        workdirs = {"cascade": arguments.workdir, "its dearest stage": folder / "work"}
    command = [sys.executable, CONTESTANT, "autorel"]
    return [Contestant(name, [*command, path, arguments.device], log) for name, path in workdirs.items()], peers


def tune(peers, source, arguments):
    """Give each back end its best batch size, and return them fastest first with their rates."""
    rates = {}
    for peer in peers:
        pairs, trials = source.take(2 * max(arguments.batch_sizes)), {}
        for peer.batch_size in arguments.batch_sizes:
            peer.label(pairs)  # OpenVINO and oneDNN compile a kernel for each new shape, which a long job pays once.
            trials[peer.batch_size] = len(pairs[0]) / peer.label(pairs)
        peer.batch_size, rates[peer] = max(trials.items(), key=lambda trial: trial[1])
    return dict(sorted(rates.items(), key=lambda item: -item[1]))


def race(ours, peers, size, rounds, source, folder=None):
    """Seconds for each round, on fresh pairs, against the back end with the best median and then our other entries."""
    seconds = {contestant: [] for contestant in (*ours, *peers)}
    for turn in range(rounds):
        pairs = source.take(size)
        if folder:
            pq.write_table(pa.table(list(pairs), ["query", "title"]), folder / "in.parquet")
        for contestant in list(seconds)[:: -1 if turn % 2 else 1]:
            time.sleep(0.05)  # Until the last one's threads stop spinning.
            seconds[contestant].append(contestant.label_file(folder) if folder else contestant.label(pairs))
    best = min(peers, key=lambda peer: np.median(seconds[peer]))
    size, spreads = len(pairs[0]), []
    for rival in (best, *ours[1:]):
        ratios = np.divide(seconds[rival], seconds[ours[0]])
        spreads.append(f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
    return [size, *(f"{size / np.median(seconds[each]):,.1f}" for each in (ours[0], best)), best.name, *spreads]


def main(arguments, folder):
    whole = arguments.stage == "cascade"
    plain, test = prepare(arguments, folder)
    ours, peers = enter(arguments, folder, plain)
    races, tunings = [], {}
    for titles in arguments.titles:
        source = (RealPairs if whole else Pairs)(arguments.data, long=titles == "long")
        for each in ours:
            each.label(source.take(64))
        large = arguments.large or (QUICK_PAIRS[titles] if arguments.quick else 5000)
        tunings[titles] = {peer: (rate, peer.batch_size) for peer, rate in tune(peers, source, arguments).items()}
        finalists = list(tunings[titles])[: arguments.finalists]
        for size, rounds, rivals in (
            (1, 15, peers),
            (100, arguments.rounds, peers),
            (large, arguments.rounds, finalists),
        ):
            if not arguments.shell_only:
                races.append(["Annotator", titles, *race(ours, rivals, size, rounds, source)])
            if titles == "short" and not arguments.quick:
                rivals = {*rivals, *(peer for peer in peers if peer.name == "torch-bf16")}  # It starts soonest.
                races.append(["shell", titles, *race(ours, rivals, size, arguments.shell_rounds, source, folder)])
    columns = ["through", "titles", "pairs", "autorel a second", "peer a second", "its back end", "ratio"]
    print(format_table([*columns, *(f"against {each.name}" for each in ours[1:])], races), flush=True)

    rows, test, reference = [], test.slice(0, arguments.test_rows or (1000 if arguments.quick else 3000)), None
    entries = sorted((*ours[::-1], *peers), key=lambda each: each.name != "torch")
    for contestant in entries:
        contestant.label((test["query"].to_pylist(), test["title"].to_pylist()))
        grades = np.array(contestant.grades)
        reference = grades if reference is None else reference
        tuned = ["{:,.0f} at {}".format(*each[contestant]) if contestant in each else "" for each in tunings.values()]
        figures = [
            (grades == reference).mean(),
            (grades == test["label"].to_numpy()).mean(),
            round(contestant.megabytes),
        ]
        rows.append([f"{contestant.name} {contestant.version}", *tuned, *figures])
        contestant.process.communicate("")
    tuned = [f"{titles}: rate at batch" for titles in tunings]
    print(
        format_table(
            ["", *tuned, f"agrees with {entries[0].name}", f"accuracy on {len(test):,} test rows", "peak MB"], rows
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workdir")
    parser.add_argument("stage", help="a stage's name, or cascade")
    parser.add_argument("data")
    parser.add_argument("--peer", nargs="+", default=[sys.executable])
    parser.add_argument("--device", choices=list(BACKENDS), default="cpu")
    parser.add_argument("--backends", nargs="+", help="torch, if it is among them, is the float32 reference")
    parser.add_argument("--large", type=int, help="5,000 by default; 300 suits a decoder on a CPU")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 48])
    parser.add_argument("--titles", nargs="+", choices=["short", "long"], default=["short", "long"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shell-rounds", type=int, default=2)
    parser.add_argument("--finalists", type=int, default=2)
    parser.add_argument("--test-rows", type=int)
    parser.add_argument("--quick", action="store_true", help="fewer pairs and back ends, through Annotator only")
    parser.add_argument("--shell-only", action="store_true", help="leave out the races through Annotator")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the peer's exports between runs")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (kept := (parsed.keep or Path(scratch)).absolute()).mkdir(exist_ok=True)
        main(parsed, kept)
