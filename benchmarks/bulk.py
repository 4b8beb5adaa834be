"""Bulk jobs through `autorel annotate`, on distinct pairs made from a labelled file's test rows.

python benchmarks/bulk.py STUDY WORKDIR DATA/esci_us.parquet --rows N...

scale   seconds and peak memory at each size
share   the time outside the models, and the measured time against what stage speeds and shares predict
kills   SIGKILL at random moments, then a full disk (a small tmpfs, so as root), against an undisturbed run
ray     engine=ray against the local engine
"""

import argparse
import filecmp
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pairs import Pairs

from autorel.cli.commands import run_command
from autorel.console import format_table, say
from autorel.scoring.backend import Backend
from autorel.settings.values import parse_arguments
from autorel.store.workdir import Workdir

BLOCK = 100_000


def write_pairs(arguments, rows, path):
    """Past the first block, a number in the query keeps the pairs distinct."""
    queries, titles = Pairs(arguments.data).take(min(rows, BLOCK))
    with pq.ParquetWriter(path, pa.schema({"query": pa.string(), "title": pa.string()})) as writer:
        for start in range(0, rows, BLOCK):
            block = {"query": [f"{query} {start // BLOCK or ''}" for query in queries], "title": titles}
            writer.write_table(pa.table(block).slice(0, rows - start))


def command(arguments, folder, output, *keys):
    paths = [f"workdir={arguments.workdir}", f"input={folder / 'in.parquet'}", f"output={output}"]
    return [sys.executable, "-m", "autorel", "annotate", *paths, *keys]


def timed(words):
    began = time.perf_counter()
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def scale(arguments, folder, rows):
    seconds, megabytes = timed(command(arguments, folder, folder / "out.parquet"))
    say(f"{rows:,} rows: {seconds:.1f} s, {rows / seconds:,.0f} a second, {megabytes:.0f} MB at most")


def share(arguments, folder, rows):
    inside, score = [], Backend.score

    def watched(*given):
        began = time.perf_counter()
        result = score(*given)
        inside.append(time.perf_counter() - began)
        return result

    Backend.score, began = watched, time.perf_counter()
    run_command("annotate", parse_arguments(command(arguments, folder, folder / "out.parquet")[4:]))
    seconds, Backend.score = time.perf_counter() - began, score
    cascade, answered = (
        Workdir.at(arguments.workdir).cascade(),
        pq.read_table(folder / "out.parquet")["stage"].to_pylist(),
    )
    stages, predicted = [cascade.stages[stage] for stage in cascade.routing.rule.path], 0
    for depth, member in enumerate(stages):  # Exact for a cascade that skips no stage.
        predicted += (rows - sum(answered.count(each.name) for each in stages[:depth])) / member.pairs_per_second
    figures = [rows, seconds, rows / seconds, predicted, seconds / predicted, f"{1 - sum(inside) / seconds:.1%}"]
    print(format_table(["rows", "seconds", "a second", "predicted", "ratio", "outside the models"], [figures]))


def kills(arguments, folder, rows):
    keys, rng = [f"chunk_rows={rows // 10}"], random.Random(0)
    seconds, _ = timed(command(arguments, folder, folder / "calm.csv", *keys))
    landed = same = 0
    while landed < arguments.kills:
        process = subprocess.Popen(
            words := command(arguments, folder, folder / "killed.csv", *keys), stdout=subprocess.DEVNULL
        )
        time.sleep(rng.uniform(0, seconds))
        process.kill()
        if process.wait():
            timed(words)
            landed, same = landed + 1, same + filecmp.cmp(folder / "calm.csv", folder / "killed.csv", shallow=False)
        (folder / "killed.csv").unlink()
    say(f"{same} of {landed} killed jobs ended with the bytes of an undisturbed one.")

    (disk := folder / "disk").mkdir()
    size = (folder / "calm.csv").stat().st_size
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size // 10}", "tmpfs", disk], check=True)
    try:
        for room in (size // 2, size, 4 * size):
            ended = subprocess.run(command(arguments, folder, disk / "out.csv", *keys), capture_output=True, text=True)
            say(f"Exit {ended.returncode}, output there: {(disk / 'out.csv').exists()}. {ended.stderr.strip()}")
            subprocess.run(["mount", "-o", f"remount,size={room}", disk], check=True)
        timed(command(arguments, folder, disk / "out.csv", *keys))
        say(f"After the full disk, the same bytes: {filecmp.cmp(folder / 'calm.csv', disk / 'out.csv', shallow=False)}")
    finally:
        subprocess.run(["umount", disk], check=True)


def ray(arguments, folder, rows):
    """A job of a tenth of the rows, in chunks of the same size, tells start-up from the time for each row."""
    table, sizes, seconds = pq.read_table(folder / "in.parquet"), (rows // 10, rows), {"local": [], "ray": []}
    for size in sizes:
        pq.write_table(table.slice(0, size), folder / "in.parquet")
        for engine, times in seconds.items():
            keys = [f"chunk_rows={rows // 20}", f"engine={engine}"]
            times.append(timed(command(arguments, folder, folder / f"{engine}.csv", *keys))[0])
    lines = {engine: np.polyfit(sizes, times, 1) for engine, times in seconds.items()}
    figures = [[engine, seconds[engine][1], start, 1e6 * slope] for engine, (slope, start) in lines.items()]
    say(format_table(["engine", f"seconds for {rows:,} rows", "start-up", "seconds a million rows"], figures))
    say(f"The same bytes: {filecmp.cmp(folder / 'local.csv', folder / 'ray.csv', shallow=False)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=(studies := {each.__name__: each for each in (scale, share, kills, ray)}))
    parser.add_argument("workdir")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000])
    parser.add_argument("--kills", type=int, default=20)
    parsed = parser.parse_args()
    for count in parsed.rows:
        scratch = Path(tempfile.mkdtemp())
        write_pairs(parsed, count, scratch / "in.parquet")
        studies[parsed.study](parsed, scratch, count)
        shutil.rmtree(scratch)
