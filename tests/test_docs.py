"""The docs' own commands and code, read from their pages."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from autorel.data.demo import GRADES
from autorel.pipeline.presets import GROUPS, options, preset
from autorel.settings.base import flatten

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
TUTORIAL = runpy.run_path(str(DOCS / "tutorial_files.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("autorel ")]


@pytest.fixture
def team(fitted):
    """The tutorial's files, and an environment in which a tiny model stands in for the default one."""
    TUTORIAL["write_files"]()
    hub = Path("hub/models--cross-encoder--ms-marco-MiniLM-L6-v2").absolute()
    shutil.copytree(fitted / "stages/minilm/model", hub / "snapshots" / ("0" * 40))
    (hub / "refs").mkdir()
    (hub / "refs/main").write_text("0" * 40)
    return os.environ | {"HF_HUB_CACHE": str(hub.parent)}


def test_the_readmes_commands_run_from_a_built_wheel(team):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    assert Path("site/autorel/py.typed").exists()
    labels = pd.read_csv("labels.csv")
    labels.assign(label=labels["label"].map(GRADES.index)).to_csv("labels.csv", index=False)
    shutil.copy("new.csv", "pairs.csv")

    environment = team | {"PYTHONPATH": str(Path("site").absolute())}
    assert [command[1] for command in commands(ROOT / "README.md")][:2] == ["fit", "annotate"]
    for command in commands(ROOT / "README.md"):
        subprocess.run([sys.executable, "-m", *command], env=environment, check=True)
    assert set(pd.read_parquet("graded.parquet")["grade"]) <= set(range(5))
    check = "import autorel; assert 'site' in autorel.__file__ and len(table) == 1"
    subprocess.run(
        [sys.executable, "-c", "".join(blocks(ROOT / "README.md", "python")) + check], env=environment, check=True
    )


def test_the_tutorial_ends_in_the_right_decision(team):
    for command in commands(DOCS / "tutorial.md"):
        subprocess.run([sys.executable, "-m", *command], env=team, check=True)
        if "output=queue.csv" in command:
            TUTORIAL["fill_in"]("queue.csv")
    difference = json.loads(Path("decision/metrics.json").read_text())["differences"]["new"]
    assert difference["outcome"] == "better" and difference["audit"]["low"] > 0
    assert len(list(Path("runs/main/reviewed").glob("*.parquet"))) == 1


def test_the_python_page_runs_inside_a_hydra_program(team):
    body = textwrap.indent("".join(blocks(DOCS / "python.md", "python")), "    ")
    body = body.replace(
        "    # People fill in", f"    runpy.run_path({str(DOCS / 'tutorial_files.py')!r})['fill_in']('queue.csv')  #"
    )
    program = f"import hydra, runpy\n@hydra.main(version_base=None)\ndef main(config):\n{body}\nmain()\n"
    Path("program.py").write_text(program)
    printed = subprocess.run([sys.executable, "program.py"], env=team, check=True, stdout=subprocess.PIPE, text=True)
    assert "better" in printed.stdout.splitlines()
    assert Path("graded.qrels").exists()


def test_the_page_of_keys_is_up_to_date_and_has_every_presets_keys():
    page = (DOCS / "keys.md").read_text()
    assert page == runpy.run_path(str(DOCS / "make_keys.py"))["page"](), "Run python docs/make_keys.py"
    for group in set(GROUPS) - {"experiment"}:
        for name in options(group):
            keys = {key for key, _ in flatten(preset(group, name, name), f"{group}.")}
            assert {key for key in keys if f"`{key}`" not in page} <= {f"{group}.name", f"{group}._target_"}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for link, _, anchor in re.findall(r"\]\(([\w./-]*)(#([\w-]+))?\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
