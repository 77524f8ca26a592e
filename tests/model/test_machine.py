import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tercet.model.machine import available_memory, numa_nodes, usable_cores

V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n"}
CGROUP = "sys/fs/cgroup"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight CPUs in the affinity mask and 10,000 bytes free, under the given system files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10_000))

    def build(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        return tmp_path

    return build


def v1_quota(quota):
    return {f"{CGROUP}/cpu/cpu.cfs_quota_us": quota, f"{CGROUP}/cpu/cpu.cfs_period_us": "100000"}


HYPERTHREADS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}\n"
    for cpu in range(8)
}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (HYPERTHREADS, 4),
        (V2 | {f"{CGROUP}/pod/app/cpu.max": "max 100000\n"}, 8),
        (V2 | {f"{CGROUP}/pod/app/cpu.max": "250000 100000\n"}, 2),
        (V2 | {f"{CGROUP}/pod/cpu.max": "50000 100000\n"}, 1),
        (V1 | v1_quota("300000"), 3),
        (V1 | v1_quota("-1"), 8),
    ],
)
def test_cores(machine, files, cores):
    assert usable_cores(machine(files)) == cores


V2_LIMIT = {
    f"{CGROUP}/pod/app/memory.max": "max\n",
    f"{CGROUP}/pod/memory.max": "5000\n",
    f"{CGROUP}/pod/memory.current": "4000\n",
    f"{CGROUP}/pod/memory.stat": "anon 3700\nactive_file 100\ninactive_file 200\n",
}
V1_LIMIT = {
    f"{CGROUP}/memory/memory.limit_in_bytes": "5000\n",
    f"{CGROUP}/memory/memory.usage_in_bytes": "4000\n",
    f"{CGROUP}/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
}


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 10_000),
        (V2 | V2_LIMIT, 1300),
        (V2 | V2_LIMIT | {f"{CGROUP}/pod/memory.high": "4500\n"}, 800),
        (V2 | V2_LIMIT | {f"{CGROUP}/pod/memory.high": "max\n"}, 1300),
        (V1 | V1_LIMIT, 1500),
        (V1 | V1_LIMIT | {f"{CGROUP}/memory/memory.limit_in_bytes": str(2**63 - 4096)}, 10_000),
    ],
)
def test_memory(machine, files, available):
    assert available_memory(machine(files)) == available


@pytest.mark.parametrize(("cpus_per_node", "nodes"), [(8, [0]), (4, [0, 1]), (3, [0, 1, 2])])
def test_only_the_nodes_of_usable_cpus_count(machine, cpus_per_node, nodes):
    links = (f"sys/devices/system/cpu/cpu{cpu}/node{cpu // cpus_per_node}" for cpu in range(16))
    assert numa_nodes(machine(dict.fromkeys(links, ""))) == nodes


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="no NUMA in this kernel")
def test_pages_are_interleaved_unless_a_policy_is_set_already():
    program = (
        "from tercet.model.compute.backends.numa import interleave_pages as interleave;"
        "print(interleave([0]), interleave([0]), open('/proc/self/numa_maps').read().split()[1])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    if output.startswith("False"):
        pytest.skip("this system forbids a memory policy, or has set one")
    assert output.split() == ["True", "False", "interleave:0"]
