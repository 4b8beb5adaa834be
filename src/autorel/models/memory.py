"""How much memory this process can still take."""

from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> int:
    """In bytes, within a container's limit."""
    available = psutil.virtual_memory().available
    quota = CGROUP.read_text().strip() if CGROUP.exists() else "max"
    return min(available, int(quota) - psutil.Process().memory_info().rss) if quota.isdigit() else available
