"""Programs that end, with all that they have started, when hpo is done with them or dies."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

# The group's leader waits for a pipe that only hpo writes to. The kernel closes that, however hpo ends.
_LEADER = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -9 0")


@contextmanager
def _own_process_group() -> Iterator[int]:
    """Yield the id of a new process group, to pass as `process_group=`. Its processes are killed on leaving."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen(_LEADER, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
                os.killpg(leader.pid, signal.SIGKILL)


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a program in a process group of its own."""
    process = None
    try:
        with _own_process_group() as group:
            yield (process := subprocess.Popen(command, process_group=group, **options))
    finally:
        if process:
            process.kill()  # It may have left the group.
            process.wait()


def end_of(file: IO[bytes], size: int) -> str:
    """Return the last `size` bytes of a file that a program has written, as text."""
    file.flush()  # Reading by offset goes past this process's own buffer.
    length = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), size, max(length - size, 0)).decode(errors="replace")


def describe_status(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was ended by a signal ({signal.strsignal(-status)})"
