"""What ``compare`` says that a paid stage cost, against a mock server's own count."""

from pathlib import Path

import pytest
from test_compare import metrics
from test_prompted_remote import mock, served  # noqa: F401


def test_compare_says_what_a_paid_stage_cost(served, mock, autorel):  # noqa: F811
    Path("a.csv").write_text("query,title,rank\n" + "".join(f"lamp,new {n} of grade 2,{n + 1}\n" for n in range(5)))
    compare, before = ("compare", "workdir=run", "runs=a.csv", "output=out"), len(mock.seen)
    assert "Paid stages cost $0.00205." in autorel(*compare)
    assert metrics()["dollars"] == pytest.approx((len(mock.seen) - before) * (200 * 2 + 10) / 1e6)
    assert "Paid stages" not in autorel(*compare)  # The answers are cached.
