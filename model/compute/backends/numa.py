"""Where memory is placed on a machine with several NUMA nodes."""

import ctypes
import platform
from collections.abc import Collection

# The C library has no functions for Linux's get_mempolicy and set_mempolicy.
_MEMORY_POLICY_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3


def interleave_pages(nodes: Collection[int]) -> bool:
    """Spread the pages that this thread and its later threads touch over these NUMA nodes.

    Every core reads a share of every matrix. By default all the weights would lie on the node that
    loaded them, and decode would have only that node's bandwidth. Returns False if the operator has
    set a policy, or if the system forbids one, as Docker does without `--cap-add SYS_NICE`.
    """
    if not (calls := _MEMORY_POLICY_CALLS.get(platform.machine())):
        return False
    (get_policy, set_policy), syscall = calls, ctypes.CDLL(None).syscall
    policy, zero = ctypes.c_int(), ctypes.c_ulong()
    if syscall(get_policy, ctypes.byref(policy), None, zero, None, zero):
        return False
    if policy.value != _MPOL_DEFAULT:
        return False
    mask = sum(1 << node for node in nodes).to_bytes(8 * (max(nodes) // 64 + 1), "little")
    # Linux reads one bit fewer than it is told to.
    return not syscall(set_policy, _MPOL_INTERLEAVE, mask, ctypes.c_ulong(8 * len(mask) + 1))
