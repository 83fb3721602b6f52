"""The memory that this process can still allocate. Every default budget derives from it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


class _CgroupFiles(NamedTuple):
    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache_keys: tuple[str, ...]  # In memory.stat.


_CGROUP_V1 = _CgroupFiles(
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupFiles(
    "", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
)


def get_available_memory() -> int:
    """Return the bytes left under the tightest limit: the machine's, a cgroup's, `ulimit -v` or Dask's."""
    process = psutil.Process()
    usage = process.memory_info()
    headrooms = [psutil.virtual_memory().available, *_read_cgroup_headrooms(usage.rss)]
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        headrooms.append(limit - usage.vms)
    if limit := _get_dask_worker_limit():
        headrooms.append(limit - usage.rss)
    return max(0, int(min(headrooms)))


def _read_cgroup_headrooms(resident_bytes: int) -> Iterator[int]:
    """Yield the bytes left in this process's cgroup and in each ancestor, where Slurm sets its limits."""
    try:
        memberships = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        controllers, _, path = membership.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        # In a container the path may be the host's, with the container's own cgroup mounted as the root.
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            directory = _CGROUP_ROOT / files.mount / ancestor
            for name in files.limits:
                with suppress(OSError, ValueError):  # No such file, or the value "max".
                    limit = int((directory / name).read_text())
                    yield limit - max(resident_bytes, _read_cgroup_usage(directory, files))


def _read_cgroup_usage(directory: Path, files: _CgroupFiles) -> int:
    """Return the cgroup's usage without its page cache, which the kernel reclaims; 0 if it is unreadable."""
    try:
        statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        page_cache = sum(int(statistics.get(key, 0)) for key in files.page_cache_keys)
        return int((directory / files.usage).read_text()) - page_cache
    except (OSError, ValueError):
        return 0


def _get_dask_worker_limit() -> int | None:
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    try:
        return distributed.get_worker().memory_manager.memory_limit
    except ValueError:  # The caller is not a Dask task.
        return None
