"""What this process may use of the machine."""

import gc
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afp", "webdav", "davfs", "afs", "9p", "virtiofs", "vboxsf", "drvfs"),
    *("lustre", "gpfs", "beegfs", "ceph", "gluster", "panfs", "weka", "gfs", "ocfs", "pvfs"),
    *("orangefs", "dvs", "fuse.", "osxfuse", "macfuse"),
)
_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000
_SWITCH_SECONDS = 0.0005


def usable_cores() -> int:
    """The cores granted to this process by a scheduler or container, not all the machine's."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No such file, or a quota of "max".
        return cores


def usable_memory() -> int:
    """In bytes: a container's limit, or else all the machine's memory."""
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(whole, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No such file, or a limit of "max".
        return whole


def end_with_parent(parent: int) -> None:
    """Make this process leave Ctrl-C to its parent, and exit when the parent is gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(0)

    os.setsid()
    Thread(target=watch, daemon=True).start()


def is_on_network(path: Path) -> bool:
    """Whether a path lies on a file system that other machines may share."""
    import psutil  # The solver uses this module, and `gpu_check` runs without psutil.

    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of several mounts on one folder, the last hides the others.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if nearest is None:
        return False
    is_remote = "remote" in nearest.opts.split(",")
    return is_remote or nearest.fstype.lower().startswith(_NETWORK_FILE_SYSTEMS)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Delay garbage collection, which would take a fifth of the time: a run's rows are many objects
    with no cycles, and a full collection walks through all of torch and Numba.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if usual[0] != _OBJECTS_BETWEEN_COLLECTIONS:  # Else another caller set it, and restores it.
            gc.set_threshold(*usual)


@contextmanager
def quick_switches() -> Iterator[None]:
    """Let a thread claim the GIL sooner. Python's own 5 ms would stall a solver, or a thread that
    talks to the database, since they retake it hundreds of times for a batch.
    """
    if changes := (usual := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        if changes:
            sys.setswitchinterval(usual)
