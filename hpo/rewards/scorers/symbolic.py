"""Symbolic equivalence of the final answer, by math-verify.

Its patterns are not linear in the response, so it gives up on reading or comparing one after 5 seconds.
"""

import atexit
import importlib.util
import logging
import os
import threading
import warnings
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

from hpo.errors import ConfigError, import_extra, missing_extra
from hpo.rewards.functions import FunctionSource, NoVerdictWarning
from hpo.rewards.in_processes import FunctionInProcesses

_EXTRA = ("math_verify", "math", "Comparing answers symbolically")
_PROCESS_SECONDS = 60
_STARTING = threading.Lock()


def _shorten(record: logging.LogRecord) -> bool:
    """Shorten and escape math-verify's log, which on a timeout quotes the whole response, control characters too."""
    record.msg, record.args = f"math-verify: {record.getMessage()!r:.120}", None
    return True


logging.getLogger("math_verify.parser").addFilter(_shorten)


def require_math_verify() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise ConfigError(missing_extra(*_EXTRA))


@cache
def _in_processes() -> FunctionInProcesses:
    """Return `score` as other threads call it. There, a timeout raises a `RewardError`."""
    function = FunctionInProcesses(FunctionSource(__name__, "score"), _PROCESS_SECONDS, min(os.cpu_count() or 1, 4))
    atexit.register(function.close)
    return function


def score(solution: str, truth: str) -> float:
    """Return 1 or 0. After a timeout the 0 comes with a `NoVerdictWarning`, which in a run fails the sample."""
    if threading.current_thread() is not threading.main_thread():  # math-verify's time limit is a signal.
        with _STARTING:
            in_processes = _in_processes()
        return in_processes(solution, truth)
    math_verify = import_extra(*_EXTRA)
    expected = math_verify.parse(truth if "\\boxed" in truth else f"\\boxed{{{truth.strip('$ ')}}}")
    if not expected:
        raise ValueError(f"math-verify cannot read the ground truth {truth!r}")
    # math-verify reports a timeout only with `raise_on_error`, and not as an Exception. Its other errors mean that the
    # text is not a formula, or that the two values are of kinds that cannot be equal.
    answers, unfinished = [], None
    try:
        with suppress(Exception):
            answers = math_verify.parse(solution, raise_on_error=True)
    except math_verify.errors.TimeoutException:
        unfinished = "reading the response"
    for pair in product(expected, answers):  # One at a time, since the plain texts may match where the formulas fail.
        try:
            with suppress(Exception):
                if math_verify.verify(*pair, raise_on_error=True):
                    return 1.0
        except math_verify.errors.TimeoutException:
            unfinished = "comparing the answer with the truth"
    if unfinished:
        warnings.warn(f"math-verify timed out {unfinished}.", NoVerdictWarning, stacklevel=2)
    return 0.0


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """Score a row of any source symbolically. Use it as `custom_reward_function.path=hpo.rewards.scorers.symbolic`."""
    return score(solution_str, str(ground_truth))
