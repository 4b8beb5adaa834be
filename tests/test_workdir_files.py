"""No output lands on a work directory's own files."""

from pathlib import Path

import pytest

from autorel.errors import AutorelError
from autorel.store.workdir import refuse_workdir_file


@pytest.mark.parametrize(
    "own",
    ["labels.parquet", "cascade.json", "Project.json", "stages/minilm/scores.parquet", "reviewed/new.csv", "report"],
)
def test_a_work_directorys_own_files_are_refused(fitted, own):
    Path("link").symlink_to(fitted)
    for output in (fitted / own, f"link/{own}", f"{fitted}/other/../{own}"):
        with pytest.raises(AutorelError, match="for itself"):
            refuse_workdir_file(output)
    for output in (own, fitted / "graded.csv", fitted / "mine" / own, f"memory://{own}"):
        refuse_workdir_file(output)
