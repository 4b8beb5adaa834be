"""One Annotator, shared by threads and kept through refits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from autorel import Annotator
from autorel.data.demo import generate
from autorel.errors import AutorelError
from autorel.scoring.backend import Backend
from autorel.store.workdir import Workdir


def test_threads_get_the_answers_and_reasons_of_one_thread(fitted, monkeypatch):
    monkeypatch.setattr("autorel.inference.answers.CHUNK_PAIRS", 7)
    demo = generate(20)
    calls = [("sofa", [*demo["title"][start : start + 20].to_pylist(), "貓糧" * (start % 2)]) for start in range(32)]
    shared = Annotator.load(fitted, device="cpu")
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: shared.annotate(*call), calls))
    monkeypatch.undo()
    alone = Annotator.load(fitted, device="cpu")
    assert together == [alone.annotate(*call) for call in calls]


def test_preloaded_stages_need_no_file(workdir):
    annotator = Annotator.load(workdir, device="cpu").preload()
    (workdir / "stages").rename(workdir / "gone")
    assert {"minilm2", "minilm"} <= set(annotator.annotate(generate(50))["stage"].to_pylist())


def test_a_call_in_flight_outlasts_reload_and_close(workdir, monkeypatch):
    demo, home, score = generate(20), Workdir(workdir), Backend.score
    expected = Annotator.load(workdir, device="cpu").annotate(demo)
    entered, released = threading.Event(), threading.Event()

    def held(self, pairs):
        if not entered.is_set():
            entered.set()
            assert released.wait(60)
        return score(self, pairs)

    monkeypatch.setattr(Backend, "score", held)
    with ThreadPoolExecutor(1) as pool:
        with Annotator.load(workdir, device="cpu") as annotator:
            assert not annotator.reload()
            in_flight = pool.submit(annotator.annotate, demo)
            assert entered.wait(60)
            home.install_cascade(replace(home.cascade(), grades=list("abcdefgh"[: len(annotator.grades)])))
            assert annotator.reload()
            assert set(annotator.annotate(demo)["grade"].to_pylist()) <= set("abcdefgh")
        released.set()
        assert in_flight.result() == expected
    with pytest.raises(AutorelError, match="closed"):
        annotator.annotate(demo)


@pytest.mark.parametrize(
    "keys", [{"max_dollars": float("nan")}, {"max_dollars": -1}, {"workers": 0}, {"device": "tpu"}]
)
def test_load_checks_its_keys_as_the_commands_do(fitted, keys):
    with pytest.raises(AutorelError, match=next(iter(keys))):
        Annotator.load(fitted, **keys)


def test_a_confidence_in_per_cent_is_refused(fitted):
    with pytest.raises(AutorelError, match="min_confidence"):
        Annotator.load(fitted).annotate(["sofa"], ["couch"], min_confidence=80)
