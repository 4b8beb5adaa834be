"""Accuracy against cost on a ladder of real LLM judges: autorel beside the paper's recipe, over random splits.

python benchmarks/ladder.py trec_dl.parquet [--reranker] [--known] [--splits 20] [--cache FOLDER]

Half of the queries calibrate and half test. For each budget, autorel tunes on all the columns, as
`cascade target.cost=BUDGET` does. The paper's recipe is tuned on every line-up of one or two stages, and of three up
to GPT-4o's price, and takes the line-up and thresholds with the best cross-validated accuracy within the budget.
With `--known`, autorel knows five random grades of each test query, and is measured on the other pairs. The recipe
cannot use them, and is measured on all.
"""

import argparse
import tempfile
from itertools import combinations

import numpy as np
import pandas as pd
from joblib import Memory

from autorel.console import format_table
from autorel.data.scores import Scores, read_score_table
from autorel.routing.episodes import labelled_queries
from autorel.routing.known_curve import route_draws
from autorel.routing.known_fit import fit_known_model
from autorel.routing.policy import Policy
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.store.cascades import StageRef, sample_of

PRICES = {
    "reranker": 0.05,
    "haiku": 72,
    "llama8b": 94,
    "gpt35": 240,
    "command_r": 303,
    "llama70b": 624,
    "gpt4o": 1223,
    "command_r_plus": 2584,
    "opus": 4345,
    "gpt4": 6991,
}
"""Dollars a million pairs."""
BUDGETS = (1, 100, 200, 300, 400, 500, 650, 800, 1000, 1250, 2000)
KNOWN_BUDGETS = (1, 100, 500, 1250)
ACCURACIES = (0.43, 0.44, 0.45, 0.46, 0.47, 0.48, 0.49, 0.5)
KNOWN, DRAWS = 5, 3


def split(path, reranker, seed):
    """The calibration scores, the test scores and the line-up."""
    table, names = pd.read_parquet(path), [name for name in PRICES if reranker or name != "reranker"]
    queries = np.random.default_rng(seed).permutation(table["query"].unique())
    splits = np.where(table["query"].isin(queries[: len(queries) // 2]), "calibration", "test")
    columns = {f"{name}.{'score' if name == 'reranker' else 'grade'}": table[name] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        table[["query", "label"]].assign(split=splits, **columns).to_parquet(f"{folder}/scores.parquet")
        read = read_score_table(f"{folder}/scores.parquet")
    stages = [StageRef(name, PRICES[name], conversion=read.conversions[name]) for name in names]
    return read.scores.of_split("calibration"), read.scores.of_split("test"), stages


def measured(state, labels, stages):
    return state.mean_cost(np.array([stage.cost for stage in stages])), (state.grade == labels).mean()


def with_known_grades(policy, calibration, test, stages):
    """The known pairs' own grades from the first stage are paid for too."""
    model, rng = fit_known_model(policy, calibration, reference=True), np.random.default_rng(0)
    queries = labelled_queries(test, model.reference, KNOWN + 1) * DRAWS
    draws = [(query, *np.split(rng.permutation(len(query.rows)), [KNOWN])) for query in queries]
    if not model.updates:
        return measured(policy.route(test.probabilities), test.labels, stages)
    rows, routing = route_draws(policy, model, test, draws)
    cost, accuracy = measured(routing.state, test.labels[rows], stages)
    return cost + stages[model.reference].cost * KNOWN * len(draws) / len(rows), accuracy


def ours(path, reranker, seed, budgets, known):
    """The test cost and accuracy for each budget."""
    calibration, test, stages = split(path, reranker, seed)
    tuner = Tuner(sample_of(calibration, stages), "fused", None, Sweep())
    policies = [tuner.tune(Target(cost=budget)).policy for budget in budgets]
    if known:
        return [with_known_grades(policy, calibration, test, stages) for policy in policies]
    return [measured(policy.route(test.probabilities), test.labels, stages) for policy in policies]


def paper_rules(path, reranker, seed):
    """Every line-up's proposed rules, each with its cost and cross-validated accuracy, then its test figures."""
    calibration, test, stages = split(path, reranker, seed)
    cheaper = [stage for stage in stages if stage.cost <= PRICES["gpt4o"]]
    rules = []
    for lineup in (*combinations(stages, 1), *combinations(stages, 2), *combinations(cheaper, 3)):
        names = [stage.name for stage in lineup]
        sample = sample_of(Scores(calibration.table, names, calibration.grades), lineup)
        tuner, probabilities = (
            Tuner(sample, "paper", None, Sweep()),
            Scores(test.table, names, test.grades).probabilities,
        )
        fits, proposed = tuner.fits["paper"], tuner.rules("paper")
        for rule in proposed[:: max(1, len(proposed) // 30)] + proposed[-1:]:
            chosen_by = fits.served.cost(rule), (fits.held_out.route(rule).grade == sample.labels).mean()
            on_test = measured(Policy(fits.combiner, rule, {}).route(probabilities), test.labels, lineup)
            rules.append((" → ".join(names), *chosen_by, *on_test))
    return pd.DataFrame(rules, columns=["lineup", "cost", "accuracy", "test_cost", "test_accuracy"])


def best_within(rules, budgets):
    ranked = rules.sort_values(["accuracy", "cost"], ascending=[False, True])
    return [ranked[ranked["cost"] <= budget * 1.000001].iloc[0][["test_cost", "test_accuracy"]] for budget in budgets]


def cost_of(accuracy, curve):
    """The cost at which a (budgets, 2) curve first reaches an accuracy, by linear interpolation."""
    return np.interp(accuracy, np.maximum.accumulate(curve[:, 1]), curve[:, 0], right=np.nan)


def report(budgets, own, paper):
    """Both have the shape (splits, budgets, 2). The errors are over splits of the one file."""
    errors = [each[..., 1].std(0, ddof=1) / len(own) ** 0.5 for each in (own, paper)]
    rows = zip(budgets, *own.mean(0).T, errors[0], *paper.mean(0).T, errors[1], strict=True)
    print(format_table(["budget", "autorel's cost", "accuracy", "±", "paper's cost", "accuracy", "±"], list(rows)))
    resamples, rows = np.random.default_rng(0).integers(len(own), size=(1000, len(own))), []
    for accuracy in ACCURACIES:
        costs = [cost_of(accuracy, each.mean(0)) for each in (own, paper)]
        ratios = [cost_of(accuracy, own[each].mean(0)) / cost_of(accuracy, paper[each].mean(0)) for each in resamples]
        rows.append([accuracy, *costs, costs[0] / costs[1], *np.nanquantile(ratios, [0.05, 0.95])])
    print(format_table(["accuracy", "autorel's cost", "paper's cost", "ratio", "5%", "95%"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--reranker", action="store_true")
    parser.add_argument("--known", action="store_true")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first split")
    parser.add_argument("--cache", help="a folder that keeps the paper's results")
    arguments = parser.parse_args()
    budgets = [each for each in (KNOWN_BUDGETS if arguments.known else BUDGETS) if arguments.reranker or each > 1]
    cached, own, paper = Memory(arguments.cache, verbose=0).cache(paper_rules), [], []
    for seed in range(arguments.first, arguments.first + arguments.splits):
        own.append(ours(arguments.table, arguments.reranker, seed, budgets, arguments.known))
        paper.append(best_within(cached(arguments.table, arguments.reranker, seed), budgets))
    report(budgets, np.array(own), np.array(paper, float))
