"""Running a program on a Sandbox Fusion server."""

import time
from functools import cache
from typing import Any

from hpo.sandbox.result import Result, SandboxError

_WAITS = (0.0, 0.5, 2.0)  # Seconds before each try.
_SLACK_SECONDS = 20  # For the server's queue and its own work.


def run_on_server(url: str, code: str, stdin: str, seconds: float, memory_mb: int, output_bytes: int) -> Result:
    limits = {"run_timeout": seconds, "compile_timeout": seconds, "memory_limit_MB": memory_mb}
    request = {"code": code, "language": "python", "stdin": stdin, **limits, "files": {}, "fetch_files": []}
    answer = _post(url, request, seconds + _SLACK_SECONDS)
    run = answer.get("run_result") if isinstance(answer, dict) else None
    if not (
        isinstance(run, dict)
        and answer.get("status") in ("Success", "Failed")
        and run.get("status") in ("Finished", "TimeLimitExceeded")
    ):
        raise SandboxError(f"The server at sandbox.url has not run the program: {answer!r:.500}")
    stdout, stderr = run.get("stdout") or "", run.get("stderr") or ""
    if max(len(stdout), len(stderr)) > output_bytes:
        return Result(stdout[-output_bytes:], stderr[-output_bytes:], "output limit")
    if run["status"] == "TimeLimitExceeded":
        return Result(stdout, stderr, "time limit")
    return Result(stdout, stderr, "error" if answer["status"] == "Failed" or run.get("return_code") else "success")


def _post(url: str, request: dict[str, Any], seconds: float) -> Any:
    import httpx  # Imported late, so that reward processes start quickly.

    for wait in _WAITS:
        time.sleep(wait)
        try:
            response = _client().post(url, json=request, timeout=seconds)
            if response.is_success:
                return response.json()
            problem = f"{response.status_code} {response.reason_phrase}"
            if response.status_code < 500 and response.status_code != 429:
                break
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            problem = f"{type(error).__name__}: {error}"
    raise SandboxError(f"The request to sandbox.url has failed: {problem}")


@cache
def _client() -> Any:
    import httpx

    return httpx.Client(limits=httpx.Limits(max_connections=None))
