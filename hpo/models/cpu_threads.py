"""Keeping GNU OpenMP's threads awake between small operators. It changes no result, and elsewhere does nothing."""

import ctypes
import os

import torch  # noqa: F401 (It loads OpenMP.)

_SOFT = 1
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
