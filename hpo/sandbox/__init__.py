"""Running a model's Python programs, on this machine or on a Sandbox Fusion server."""

from hpo.sandbox.result import Result, SandboxError
from hpo.sandbox.sandbox import Sandbox

__all__ = ["Result", "Sandbox", "SandboxError"]
