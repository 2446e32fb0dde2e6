"""CPU tuning for GNU OpenMP and glibc's allocator. It changes no result, and does nothing with other libraries."""

import ctypes
import os
import platform

import torch  # noqa: F401 (It loads OpenMP.)

_SOFT = 1
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8  # From malloc.h.
try:
    _pause = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
except (AttributeError, OSError):  # Another OpenMP, or none.
    _pause = None  # type: ignore[assignment]


def release_cpu_threads() -> None:
    """End the calling thread's OpenMP team, which starts again when it is needed.

    Each thread that computes has a team of its own. When all teams together outnumber the cores, GNU OpenMP's threads
    sleep between operators instead of spinning, and every small operator then pays for waking them.
    """
    if _pause:
        _pause(_SOFT)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. Otherwise every step's activations need pages faulted in and zeroed again.

    All threads get one arena, so that training reuses what the engine's thread has freed.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in {_TRIM_THRESHOLD: -1, _TOP_PAD: 1 << 26, _MMAP_THRESHOLD: 1 << 25, _ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(setting, value)
