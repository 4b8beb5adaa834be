"""``engine=ray``: an actor pool for each stage, on Ray Data.

Only chunk numbers flow through Ray. Actors read the rows from the job's folder and save scores there, as the local
engine does, so a lost worker costs a few seconds and the answers are the same.
"""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from autorel.bounds import Count
from autorel.errors import AutorelError
from autorel.inference.labeller import Labeller
from autorel.jobs.chunks import Chunks
from autorel.scoring.cpu import usable_cores
from autorel.signals import sigterm_kept
from autorel.store.workdir import Workdir

RETRIES = 3
"""Ray's default has no limit, so a chunk that kills its worker would loop for ever."""


def _recheck(make_labeller: Callable[[], Labeller]) -> None:
    make_labeller().rechecked()


class StageActor:
    def __init__(self, chunks: Chunks, stage: int, make_labeller: Callable[[], Labeller]) -> None:
        self.chunks, self.stage, self.make_labeller = chunks, stage, make_labeller
        self.labeller: Labeller | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.labeller = self.labeller or self.make_labeller()
        cut = self.labeller.cut
        for chunk in batch["chunk"].tolist():
            self.chunks.route(chunk, self.labeller, through=self.stage)
        return batch | {"cut": batch["cut"] + self.labeller.cut - cut}


@dataclass(frozen=True)
class Cluster:
    """``actors`` and ``devices`` have one entry for each stage of the line-up."""

    address: str | None = None
    actors: list[Count] | None = None
    devices: list[Literal["cpu", "gpu"]] | None = None

    def score(self, chunks: Chunks, pending: list[int], labeller: Labeller) -> Iterator[int]:
        names = labeller.cascade.names
        for key, values in (("actors", self.actors), ("devices", self.devices)):
            if values is not None and len(values) != len(names):
                raise AutorelError(f"ray.{key} needs one value for each of the stages {', '.join(names)}.")
        ray = self._connect()
        try:
            yield from self._pipeline(ray, chunks, pending, labeller)
        except ray.exceptions.RayError as error:
            cause = next((line for line in reversed(str(error).strip().splitlines()) if line.strip()), "")
            raise AutorelError(f"The Ray job failed: {cause} The same command carries on from here.") from error
        finally:
            ray.shutdown()

    def _connect(self) -> Any:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        options: dict[str, Any] = {"address": self.address}
        if self.address is None:
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Read on import; keeps Ray on loopback.
            options = {"address": "local", "include_dashboard": False, "num_cpus": usable_cores()}
        import ray
        import ray.data

        try:
            with sigterm_kept():  # Ray's own handler would exit with 15, and say nothing.
                ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise AutorelError(f"There is no Ray cluster at ray.address={self.address}.") from error
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        ray.data.DataContext.get_current().enable_progress_bars = False
        return ray

    def _pipeline(self, ray: Any, chunks: Chunks, pending: list[int], labeller: Labeller) -> Iterator[int]:
        cascade, resources = labeller.cascade, ray.cluster_resources()
        has_gpus = resources.get("GPU", 0) > 0
        devices = self.devices or ["gpu" if has_gpus and ref.gpu else "cpu" for ref in cascade.stages]
        if "gpu" in devices and not has_gpus:
            raise AutorelError("ray.devices asks for a GPU, and the cluster has none.")
        workdir = Workdir(labeller.workdir.root.absolute())
        runtime = replace(labeller.runtimes[0], cache=workdir.cache, workers=1)
        if runtime.max_dollars is not None:  # Each paid stage has its own actor, so each gets a part of the cap.
            paid = sum(kind.paid for kind in labeller.kinds.values())
            runtime = replace(runtime, max_dollars=runtime.max_dollars / max(paid, 1))
        runtimes = [replace(runtime, device=device) for device in devices]
        chunks.folder.ledgers.mkdir(exist_ok=True)
        shared = partial(
            Labeller, workdir, runtimes, cascade, chunks.folder.ledgers, labeller.known_model(chunks.known)
        )
        ray.get(ray.remote(num_gpus=int("gpu" in devices), max_retries=RETRIES)(_recheck).remote(shared))

        dataset = ray.data.from_items(
            [{"chunk": chunk, "cut": 0} for chunk in pending], override_num_blocks=len(pending)
        )
        for device, unit in (("cpu", "CPU"), ("gpu", "GPU")):
            stages = [stage for stage in labeller.path if devices[stage] == device]
            resources[device] = self._pools(labeller, stages, resources.get(unit, 0), len(pending))
        for stage in labeller.path:
            size, each = resources[devices[stage]][stage]
            dataset = dataset.map_batches(
                StageActor,
                fn_constructor_args=(chunks, stage, shared),
                batch_size=None,
                compute=ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=1),
                max_restarts=RETRIES,
                max_task_retries=RETRIES,
                **({"num_cpus": each} if devices[stage] == "cpu" else {"num_cpus": 0, "num_gpus": each}),
            )
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            labeller.cut += int(batch["cut"].sum())
            yield from batch["chunk"].tolist()

    def _pools(self, labeller: Labeller, stages: list[int], units: float, chunks: int) -> dict[int, tuple[int, float]]:
        """Each stage's number of actors, by its share of the work, and how much of a core or GPU each reserves."""
        shares, sizes = labeller.cascade.time_shares, {}
        for stage in stages:
            fair = int(np.ceil(units * shares[stage] / (sum(shares[other] for other in stages) or 1)))
            size = self.actors[stage] if self.actors else fair
            sizes[stage] = max(1, min(size, chunks, labeller.kinds[stage].max_actors or size))
        # Halves, quarters and so on, since an actor cannot straddle two GPUs or nodes.
        each = 2.0 ** -np.ceil(np.log2(max(sum(sizes.values()) / max(units, 1), 1)))
        return {stage: (size, float(each)) for stage, size in sizes.items()}
