"""The memory available to this process."""

import ctypes
import platform
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> int:
    """The free memory in bytes, allowing for a container's limit."""
    available = psutil.virtual_memory().available
    quota = CGROUP.read_text().strip() if CGROUP.exists() else "max"
    return min(available, int(quota) - psutil.Process().memory_info().rss) if quota.isdigit() else available


def release_freed_memory() -> None:
    """Give the system back the gaps that freed arrays have left in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
