"""The memory available to this process."""

from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> int:
    """The free memory in bytes, allowing for a container's limit."""
    available = psutil.virtual_memory().available
    quota = CGROUP.read_text().strip() if CGROUP.exists() else "max"
    return min(available, int(quota) - psutil.Process().memory_info().rss) if quota.isdigit() else available
