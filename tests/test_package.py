import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd

from autorel.cli.commands import COMMANDS
from autorel.data.demo import GRADES, generate
from autorel.pipeline.presets import GROUPS, options, preset
from autorel.settings.base import flatten

ROOT = Path(__file__).parent.parent


def test_the_readmes_commands_run_from_a_built_wheel(tiny):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    assert Path("site/autorel/py.typed").exists()
    hub = Path("hub/models--cross-encoder--ms-marco-MiniLM-L6-v2")  # A tiny model stands in for the real one.
    shutil.copytree(tiny["bert"], hub / "snapshots" / ("0" * 40))
    (hub / "refs").mkdir()
    (hub / "refs/main").write_text("0" * 40)
    demo = generate(80).to_pandas()
    demo.assign(label=demo["label"].map(GRADES.index)).to_csv("labels.csv", index=False)
    demo[["query", "title"]].to_csv("pairs.csv", index=False)

    readme = (ROOT / "README.md").read_text()
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute()), "HF_HUB_CACHE": str(hub.parent.absolute())}
    commands = re.findall(r"^autorel \w+ \S+=.*", readme, re.MULTILINE)
    assert [command.split()[1] for command in commands] == ["fit", "annotate"]
    for command in commands:
        subprocess.run([sys.executable, "-m", *shlex.split(command, comments=True)], env=environment, check=True)
    assert set(pd.read_parquet("graded.parquet")["grade"]) <= set(range(5))
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    check = "import autorel; assert 'site' in autorel.__file__ and len(table) == 1"
    subprocess.run([sys.executable, "-c", example + check], env=environment, check=True)


def test_help_loads_no_library():
    script = "import sys; from autorel.cli import main; main(['fit', '--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "data.path" in printed
    assert not {"numpy", "hydra", "pyarrow", "rich"} & set(printed.split())


def test_the_docs_name_every_key_and_command():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    keys = {key for settings in COMMANDS.values() for key in settings.known_keys()}
    for group in set(GROUPS) - {"experiment"}:
        keys |= {key for name in options(group) for key, _ in flatten(preset(group, name, name), f"{group}.")}
    hidden = {"data.name", "logger.name", "router.name", "thresholds.name", "calibrator._target_"}
    assert {key for key in keys - hidden if f"`{key}" not in docs} == set()
