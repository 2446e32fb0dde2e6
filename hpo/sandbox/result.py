"""How a program has ended."""

from typing import Literal, NamedTuple


class SandboxError(RuntimeError):
    """The program could not be run. That says nothing about the program, so it must not become a score."""


class Result(NamedTuple):
    stdout: str
    stderr: str
    outcome: Literal["success", "error", "time limit", "output limit"]  # Running out of memory is an error.
