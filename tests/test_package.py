import subprocess
import sys


def test_help_loads_no_library():
    script = "import sys; from autorel.cli import main; main(['fit', '--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "data.path" in printed
    assert not {"numpy", "hydra", "pyarrow", "rich"} & set(printed.split())
