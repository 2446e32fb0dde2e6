"""The choice of where programs run, and their limits."""

import os
import threading
from dataclasses import dataclass
from functools import cache

from hpo.errors import ConfigError
from hpo.sandbox.fusion import run_on_server
from hpo.sandbox.local import check_local_runner, run_locally
from hpo.sandbox.result import Result

_SERVER_CONCURRENCY = 64


@dataclass(frozen=True)
class Sandbox:
    """The fields are the `sandbox` keys of the configuration."""

    url: str | None = None
    local: bool = False
    timeout: float = 10.0
    memory_limit_mb: int = 1024
    output_limit_mb: float = 8.0
    max_concurrent: int | None = None

    @property
    def concurrency(self) -> int:
        return self.max_concurrent or (_SERVER_CONCURRENCY if self.url else os.cpu_count() or 1)

    def require(self, user: str) -> None:
        """Raise unless programs can run. `user` names what needs them."""
        if not (self.url or self.local):
            raise ConfigError(
                f"{user} runs the model's code. Set sandbox.url to a Sandbox Fusion server's /run_code, or set "
                "sandbox.local=true to run it on this machine, where it can do all that you can."
            )
        if not self.url:
            check_local_runner(self.memory_limit_mb)

    def run(self, code: str, stdin: str = "") -> Result:
        """Run a Python program. This blocks, and may be called from any thread."""
        self.require("Sandbox.run")
        limits = (self.timeout, self.memory_limit_mb, int(self.output_limit_mb * 2**20))
        with _places(self):
            return run_on_server(self.url, code, stdin, *limits) if self.url else run_locally(code, stdin, *limits)


@cache
def _places(sandbox: Sandbox) -> threading.Semaphore:
    return threading.Semaphore(sandbox.concurrency)
