"""Running a program in a process with limits. That guards against accidents, and is no security boundary."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from hpo.errors import ConfigError
from hpo.sandbox.result import Result
from hpo.subprocesses import describe_status, end_of, running

# The limits are set in the child, since `preexec_fn` is not safe in a process that has threads.
_LIMITING = """
import os, resource, sys
for name, most in zip(("AS", "FSIZE", "CORE"), sys.argv[1:]):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (int(most), int(most)))
os.execv(sys.executable, [sys.executable, "-s", "-u", "-X", "utf8", "main.py"])
"""
# None of the run's own variables, which may hold secrets. A thread pool alone can exceed the limit on memory.
_VARIABLES = {"PATH": os.defpath, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
_CHECK_SECONDS = 60


def run_locally(code: str, stdin: str, seconds: float, memory_mb: int, output_bytes: int) -> Result:
    with ExitStack() as held:
        folder = held.enter_context(TemporaryDirectory(prefix="hpo-code-", ignore_cleanup_errors=True))
        Path(folder, "main.py").write_text(code, encoding="utf-8")
        given, output, errors = (held.enter_context(TemporaryFile()) for _ in range(3))
        given.write(stdin.encode())
        given.seek(0)
        command = [sys.executable, "-I", "-S", "-c", _LIMITING, str(memory_mb << 20), str(output_bytes + 1), "0"]
        variables = _VARIABLES | {"HOME": folder, "TMPDIR": folder, "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", "")}
        with running(command, stdin=given, stdout=output, stderr=errors, cwd=folder, env=variables) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
        # The folder's name is random, and would make a group's equal tracebacks differ.
        stdout, stderr = end_of(output, output_bytes), end_of(errors, output_bytes).replace(f"{folder}/", "")
        if any(os.fstat(file.fileno()).st_size > output_bytes for file in (output, errors)):
            return Result(stdout, stderr, "output limit")
        if status is None:
            return Result(stdout, stderr, "time limit")
        if status:
            return Result(stdout, stderr or f"The program {describe_status(status)}.", "error")
        return Result(stdout, stderr, "success")


@cache
def check_local_runner(memory_mb: int) -> None:
    """Raise if even an empty program fails, which would otherwise score every program as wrong."""
    if (result := run_locally("", "", _CHECK_SECONDS, memory_mb, 2**20)).outcome != "success":
        raise ConfigError(f"Python cannot start with sandbox.memory_limit_mb={memory_mb}: {result.stderr[-500:]}")
