"""Starting this machine's ranks of a distributed run.

Lightning's own launcher would rerun the whole command line in each rank, which breaks ``fit``, sweeps and notebooks.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from autorel.errors import AutorelError
from autorel.scoring.cpu import usable_cores
from autorel.training.plan import Plan


def launch(folder: Path, plan: Plan) -> None:
    environment = {"OMP_NUM_THREADS": str(max(1, usable_cores() // plan.devices)), **os.environ}
    if plan.hardware.num_nodes == 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "NODE_RANK": "0"}
    command = [sys.executable, "-m", "autorel.training.run", str(folder)]
    ranks = [
        subprocess.Popen(command, stdin=subprocess.PIPE, env=environment | {"LOCAL_RANK": str(rank)})
        for rank in range(plan.devices)
    ]
    try:
        while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    if any(codes):
        raise AutorelError(
            "A training process failed, as shown above. The same command resumes from the last checkpoint."
        )
