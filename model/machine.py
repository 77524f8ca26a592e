"""The cores and the memory that this process may use, which in a container are not the host's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")

# For cgroup v2 and v1: the limit's file, the usage's file, and the prefix of memory.stat's totals.
# Past memory.high the kernel throttles the group, which stops a model as surely as memory.max does.
_MEMORY_FILES = (
    ("memory.high", "memory.current", ""),
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the CPU quota. More threads only contend."""
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    return max(1, math.floor(min([cores, *_cpu_quotas(root)])))


def numa_nodes(root: Path = _ROOT) -> list[int]:
    """The NUMA nodes of the CPUs in the affinity mask. Only Linux reports any."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    links = (link for cpu in cpus for link in root.glob(f"sys/devices/system/cpu/cpu{cpu}/node*"))
    return sorted({int(link.name.removeprefix("node")) for link in links})


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping, or meeting a cgroup's limit."""
    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms(root)]))


def _core_of(cpu: int, root: Path) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return _read(siblings) or str(cpu)


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups("cpu", root):
        quota, period = _read(group / "cpu.max").split() or (
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit():  # "max" and "-1" mean none
            yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups("memory", root):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if (limit := _read(group / limit_file)).isdigit():
                words = _read(group / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                # Cached files, such as the weights just downloaded, count as used but give way.
                cached = sum(int(stat.get(f"{prefix}{s}_file", 0)) for s in ("active", "inactive"))
                yield int(limit) - int(_read(group / usage_file) or 0) + cached


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
