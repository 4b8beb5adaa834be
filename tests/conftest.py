import contextlib
import io
import os
import shutil
import socket
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["OMP_NUM_THREADS"] = "1"  # The models are tiny, and tests run side by side.

import pytest
import tiny_models
from filelock import FileLock

from autorel.cli import main
from autorel.scoring.backend import Backend


def run_cli(*arguments):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        main([str(argument) for argument in arguments])
    return printed.getvalue()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


@pytest.fixture
def autorel():
    """Run a command, and return what it printed."""
    return run_cli


@pytest.fixture
def refusal():
    """Run a command that must fail, and return its message."""

    def refused(*arguments):
        message = io.StringIO()
        with contextlib.redirect_stderr(message), pytest.raises(SystemExit) as ended:
            run_cli(*arguments)
        assert ended.value.code == 1
        assert len(message.getvalue().strip().splitlines()) <= 2
        return message.getvalue()

    return refused


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Make a folder once for all test processes, or once for all runs if AUTOREL_TEST_CACHE names a folder."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root
    root = Path(os.environ.get("AUTOREL_TEST_CACHE") or root)

    def made(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return made


@pytest.fixture(scope="session")
def tiny(once):
    folder = once("models", tiny_models.save_all)
    return {name: folder / name for name in tiny_models.CONFIGS}


@pytest.fixture(scope="session")
def fitted(once, tiny):
    """A work directory that tests must not change: two tiny stages on the demo data, both in use."""

    def fit(folder):
        shared = (f"workdir={folder}", f"stage.model={tiny['bert']}", "stage.lr=3e-3", "stage.head_lr_factor=1")
        shared += ("device=cpu", "trainer=cpu", "stage.precision=float32")
        run_cli("train", "data=demo", "data.queries=400", "stage=minilm2", "stage.layers=1", "stage.epochs=3", *shared)
        run_cli("train", "stage=minilm", "stage.epochs=6", *shared)
        routing = ("stages=[minilm2,minilm]", "costs=[1,3]", "thresholds=fixed", "thresholds.tau=[0.5,0.0]")
        run_cli("cascade", f"workdir={folder}", "device=cpu", "force=true", *routing)
        run_cli("evaluate", f"workdir={folder}")

    return once("fitted", fit)


@pytest.fixture
def workdir(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "work")


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        yield browser
        browser.close()


@pytest.fixture
def page_of(browser):
    """Open a file in Chromium, making sure that it loads nothing else and reports no error."""

    def opened(path):
        page, faults, address = browser.new_page(), [], path.absolute().as_uri()
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        assert not faults
        return page

    return opened


@pytest.fixture
def unused_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture
def scored(monkeypatch):
    """The number of pairs in each call to an engine."""
    counts, score = [], Backend.score
    monkeypatch.setattr(Backend, "score", lambda self, *pairs: counts.append(len(pairs[0])) or score(self, *pairs))
    return counts
