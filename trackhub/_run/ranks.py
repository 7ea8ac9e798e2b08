"""Which process of a distributed job this is, and agreeing on a stop among them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any


def detect_rank(warn: Callable[[str], None]) -> int:
    if group := _process_group():
        return int(group.get_rank())
    if os.environ.get("RANK", "").isdecimal() and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"])
    # Lightning's launcher sets no RANK. On several nodes this sum is not the true rank, but only rank 0 gets 0.
    if "WORLD_SIZE" in os.environ and (rank := _count("NODE_RANK") + _count("LOCAL_RANK")):
        return rank
    for variable in ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if (tasks := _count(variable)) > 1:
            warn(
                f"{variable} is {tasks}, and each task records a run, as they may be independent jobs. "
                "If they are the ranks of one job, pass rank= or set TRACKHUB_RANK."
            )
            break
    return 0


def in_process_group() -> bool:
    group = _process_group()
    return bool(group and group.get_world_size() > 1)


def node_count() -> int:
    """Ask the launcher's variables. SLURM's count only in a process group, since its tasks may be separate jobs."""
    if own := _count("LOCAL_WORLD_SIZE"):
        return _count("GROUP_WORLD_SIZE") or max(1, _count("WORLD_SIZE") // own)
    return max(1, _count("SLURM_STEP_NUM_NODES")) if in_process_group() else 1


def node_number() -> int:
    if given := next((name for name in ("GROUP_RANK", "NODE_RANK") if name in os.environ), None):
        return _count(given) if "WORLD_SIZE" in os.environ else 0
    if own := _count("LOCAL_WORLD_SIZE"):
        return _count("RANK") // own
    return _count("SLURM_NODEID") if in_process_group() else 0


def is_first_of_later_node() -> bool:
    return node_number() > 0 and not _count("LOCAL_RANK" if "LOCAL_RANK" in os.environ else "SLURM_LOCALID")


def agree_on_stop(reason: str | None) -> str | None:
    """Return the reason of the lowest rank that wants to stop. Every rank must call this."""
    group = _process_group()
    reasons: list[str | None] = [None] * group.get_world_size()
    group.all_gather_object(reasons, reason)
    return next((each for each in reasons if each is not None), None)


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    ready = distributed and getattr(distributed, "is_initialized", None) and distributed.is_initialized()
    return distributed if ready else None
