import json


def test_fit(workdir):
    print(json.loads((workdir / "report/metrics.json").read_text())["exits"])
