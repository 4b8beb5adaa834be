"""Starting this machine's ranks of a distributed run.

Lightning's own launcher would rerun the whole command line in each rank, which breaks ``fit``, sweeps and notebooks.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from autorel.console import RANK_VARIABLE
from autorel.errors import AutorelError
from autorel.scoring.cpu import usable_cores
from autorel.signals import STOP_SIGNALS, Stopped
from autorel.training.plan import TrainingPlan

CLUSTER_VARIABLES = ("RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
"""A scheduler's variables. The ranks must not inherit them, or torch and Lightning would misread their own rank."""


def launch(folder: Path, plan: TrainingPlan) -> None:
    inherited = {name: value for name, value in os.environ.items() if name not in CLUSTER_VARIABLES}
    environment = {"OMP_NUM_THREADS": str(max(1, usable_cores() // plan.devices)), **inherited}
    if plan.hardware.num_nodes == 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "NODE_RANK": "0"}
    # With -P nothing is imported from the current folder, which may be someone else's work directory.
    command = [sys.executable, "-P", "-m", "autorel.training.run", str(folder)]
    ranks = [
        subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment | dict.fromkeys(("LOCAL_RANK", RANK_VARIABLE), str(rank))
        )
        for rank in range(plan.devices)
    ]
    try:
        while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    for rank in ranks:
        if -rank.returncode in STOP_SIGNALS:
            raise Stopped(-rank.returncode)
    if any(codes):
        raise AutorelError(
            "A training process failed, as shown above. The same command resumes from the last checkpoint."
        )
