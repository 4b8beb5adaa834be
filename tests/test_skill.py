from pathlib import Path

import numpy as np
import pytest
from routing import simulation
from simulate_scores import simulate

from autorel.routing.crossfit import Sample
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner

TABLE = ("scores=s.parquet", "costs=[5,50,200]")


@pytest.fixture
def table():
    return simulate(1600, 800, 0.5, 0).to_pandas()


def tuned(probabilities, labels, groups, target=None):
    sample = Sample(np.array(probabilities), labels, groups, 1.0 + np.arange(len(probabilities)))
    return Tuner(sample, "fused", None, Sweep()).tune(target or Target())


def test_shuffled_labels_are_refused_and_the_cascade_in_use_stays(autorel, refusal, table):
    table.to_parquet("s.parquet")
    autorel("cascade", *TABLE)
    before = Path("runs/main/cascade.json").read_bytes()
    table.assign(label=np.random.default_rng(0).permutation(table["label"])).to_parquet("s.parquet")
    for keys in ([], ["router=paper", "thresholds=fixed", "thresholds.tau=[0.2,0.2,0.2]"], ["target.cost=60"]):
        assert "shows no skill" in refusal("cascade", *TABLE, *keys)
    assert Path("runs/main/cascade.json").read_bytes() == before
    assert "shows no skill" in autorel("cascade", *TABLE, "force=true")
    assert Path("runs/main/cascade.json").read_bytes() != before


def test_a_good_stage_that_no_pair_reaches_lends_no_skill(refusal, table):
    small = list(table.filter(like="small.p"))
    table[small] = np.random.default_rng(0).dirichlet(np.ones(5), len(table))
    table.to_parquet("s.parquet")
    assert "shows no skill" in refusal("cascade", *TABLE, "target.cost=5")


def test_a_stage_with_skill_is_taken_over_a_cheaper_one_without():
    rng, groups = np.random.default_rng(0), np.arange(3000) // 10
    chance = rng.uniform(0, 0.45, 3000)
    labels, constant = (rng.random(3000) < chance).astype(int), np.full(3000, 0.2)
    result = tuned([np.column_stack([1 - p, p]) for p in (constant, chance)], labels, groups)
    assert (result.policy.rule.path, result.skill.is_clear) == ((1,), True)


def test_one_huge_query_does_not_hide_the_skill_on_the_others():
    rows = simulation(1500, 10, 0.5, 0)[0]
    labels, groups = rows.labels.copy(), np.minimum(rows.groups, 100)
    labels[groups == 100] = 2
    assert tuned(rows.probabilities[:1], labels, groups).skill.is_clear


def test_reversed_grades_show_no_skill_unless_they_are_remapped():
    rows = simulation(1000, 10, 0.5, 0)[0]
    sample = Sample(rows.probabilities[:1], 4 - rows.labels, rows.groups, np.ones(1))
    paper, default = (Tuner(sample, router, None, Sweep()).tune(Target()) for router in ("paper", "fused"))
    assert (paper.skill.is_clear, default.skill.is_clear) == (False, True)
    assert default.accuracy > rows.right[0].mean() - 0.05


def test_every_summary_has_the_commonest_grade_and_none_the_price_of_people(autorel, table):
    table.to_parquet("s.parquet")
    tuning, test = (rows["label"].value_counts(normalize=True).max() for _, rows in table.groupby("split"))
    assert f"commonest grade has accuracy {tuning:.3f}" in autorel("cascade", *TABLE)
    assert "commonest_grade" in autorel("cascade", "--multirun", "target.max_drop=0.01,0.05").split("Ranked by")[1]
    for text in (autorel("evaluate"), Path("runs/main/report/report.html").read_text()):
        assert f"commonest grade is right on {test:.1%}" in text
        assert "$500,000" not in text
