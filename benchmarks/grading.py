"""Replay held-out queries through the grading page's picks, with their labels as the rater.

python benchmarks/grading.py WORKDIR [--split calibration] [--settle 0.85 0.9] [--browser]

The stages' scores are the stored ones, so no model runs. Accuracy is over all pairs, the graded ones included.
--browser instead times the real page in Chromium, from a key to the new suggestions, on a query of 100 products.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from service import AUTOREL, started

from autorel.console import format_table, say
from autorel.routing.episodes import labelled_queries
from autorel.routing.informative import is_settled, most_informative
from autorel.routing.known_curve import route_draws
from autorel.stats import clustered_interval
from autorel.store.workdir import Workdir

SHARE = 0.2
TIME_A_KEY = """(key) => new Promise((resolve) => {
    const began = performance.now(), painted = () => setTimeout(() => resolve(performance.now() - began));
    const observer = new MutationObserver(() => requestAnimationFrame(painted));
    observer.observe(document.querySelector("main"), {childList: true});
    document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
})"""


def replay(policy, scores, query, pick, stop):
    """Grade one query until ``stop(graded, confidence)``. Gives, for each step, which pairs are right."""
    graded, steps = [], []
    while True:
        rest, known = np.delete(np.arange(len(query.rows)), graded), np.array(graded, int)
        right, confidence = np.ones(len(query.rows), bool), np.zeros(0)
        if len(rest):
            if graded:
                state = route_draws(policy, policy.known, scores, [(query, known, rest)])[1].state
            else:
                state = policy.route(scores.probabilities[:, query.rows])
            right[rest], confidence = state.grade == scores.labels[query.rows[rest]], state.confidence
        steps.append((right, confidence))
        if not len(rest) or stop(len(graded), confidence):
            return steps
        graded.append(rest[pick(query.pairs.take(rest), query.pairs.take(known), confidence)])


def summary(name, ends):
    """``ends`` has each query's last step."""
    right = np.concatenate([right for right, _ in ends])
    groups = np.repeat(np.arange(len(ends)), [len(right) for right, _ in ends])
    suggested = sum(len(confidence) for _, confidence in ends)
    value, low, high = clustered_interval(1.0 * right, groups)
    own = f"{1 - (~right).sum() / suggested:.3f}", f"{np.concatenate([each for _, each in ends]).mean():.3f}"
    return [name, f"{1 - suggested / len(right):.1%}", f"{value:.3f} ({low:.3f} to {high:.3f})", *own]


def time_the_page(workdir, scores, queries, folder):
    from playwright.sync_api import sync_playwright

    rows = max(queries, key=lambda query: len(query.rows)).rows[:100]
    pq.write_table(table := scores.table.select(["query", "title"]).take(rows), folder / "pairs.parquet")
    grades = dict(zip(table["title"].to_pylist(), scores.labels[rows], strict=True))
    shutil.copytree(workdir, folder / "work", ignore=shutil.ignore_patterns("labels.parquet", "queues", "reviewed"))
    keys = [f"workdir={folder / 'work'}", f"input={folder / 'pairs.parquet'}", "port=0", "settle=1"]
    with started(*AUTOREL, "serve", *keys) as (_, url), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_init_script("localStorage.rater = 'replay'")
        page.goto(url)
        page.click("a.card")
        buttons = page.locator("button.grade kbd")
        times = [
            page.evaluate(TIME_A_KEY, buttons.nth(int(grades[page.inner_text(".ask h2")])).inner_text())
            for _ in range(30)
        ]
    say(f"Among {len(rows)} products: median {np.median(times):.0f} ms, slowest {max(times):.0f} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir")
    parser.add_argument("--split", default="test", choices=["calibration", "test"])
    parser.add_argument("--settle", type=float, nargs="+", default=[0.85, 0.9, 0.95])
    parser.add_argument("--browser", action="store_true")
    arguments = parser.parse_args()
    workdir, rng = Workdir.at(arguments.workdir), np.random.default_rng(0)
    cascade = workdir.cascade()
    policy, scores = cascade.routing, workdir.held_out(cascade).of_split(arguments.split)
    queries = labelled_queries(scores, None, min_pairs=1)
    if arguments.browser:
        with tempfile.TemporaryDirectory() as folder:
            return time_the_page(workdir.root, scores, queries, Path(folder))
    picks = {
        "the page's picks": lambda *state: most_informative(policy.known.kernel, *state)[0],
        "least confident": lambda *state: most_informative(None, *state)[0],
        "random": lambda pairs, *_: rng.integers(len(pairs.titles)),
    }
    rows = [summary("no grades", [replay(policy, scores, each, None, lambda *_: True)[-1] for each in queries])]

    def has_share(graded, confidence):
        return graded + 1 > SHARE * (graded + len(confidence)) + 1e-9

    for name, pick in picks.items():
        ends = [replay(policy, scores, query, pick, has_share)[-1] for query in queries]
        rows.append(summary(f"a fifth of each query, {name}", ends))

    def settled(graded, confidence, goal=max(arguments.settle)):  # noqa: B008
        return is_settled(confidence, graded, goal)

    replays = [replay(policy, scores, query, picks["the page's picks"], settled) for query in queries]
    for goal in arguments.settle:
        ends = [
            next((step for n, step in enumerate(steps) if settled(n, step[1], goal)), steps[-1]) for steps in replays
        ]
        rows.append(summary(f"until settled, settle={goal:g}", ends))
    say(f"{len(scores):,} {arguments.split} pairs of {len(queries)} queries, {cascade.description}.")
    say(format_table(["", "Graded", "Accuracy (90% interval)", "Of suggestions", "As expected"], rows))


if __name__ == "__main__":
    main()
