"""No output lands on a work directory's own files."""

from pathlib import Path

import pytest

from autorel.errors import AutorelError
from autorel.store.workdir import Workdir, refuse_workdir_file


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


def test_a_stored_name_cannot_lead_out_of_the_work_directory(fitted):
    home = Workdir(fitted)
    cascade = home.cascade()
    cascade.rows, cascade.stages[0].name = "../labels", "../../other"
    with pytest.raises(AutorelError, match="not a file name"):
        home.held_out(cascade)
    with pytest.raises(AutorelError, match="not a file name"):
        home.stage_of(cascade.stages[0])
