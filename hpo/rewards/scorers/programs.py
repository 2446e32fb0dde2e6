"""Scoring a Python program by the share of test cases that it passes. The cases are in verl's and APPS's layout."""

import json
import re
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from hpo.errors import DataError
from hpo.sandbox import Sandbox

DATA_SOURCES = ("codecontests", "apps", "codeforces", "taco")
MOST_CASES = 10  # As in verl.
_BLOCK = re.compile(r"^[ \t]*```([\w+]*)[ \t\r]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
# Problems that name a function are written for a judge that has imported these.
_PRELUDE = "".join(
    f"from {name} import *\nimport {name}\n" for name in ("typing", "collections", "itertools", "functools")
) + ("import bisect, heapq, math, re, string, sys\n")
_CALLING = """
import json as _json, sys as _sys
_function = getattr(Solution(), {name!r}) if hasattr(globals().get("Solution"), {name!r}) else globals()[{name!r}]
_result = _function(*_json.loads({arguments!r}))
_sys.stdout.write({mark!r} + _json.dumps(_result))
"""


class Case(NamedTuple):
    given: Any
    expected: Any
    function: str | None = None
    assertion: str | None = None


def read_cases(truth: Any) -> list[Case]:
    """Return the cases that are run: the first `MOST_CASES`."""
    with suppress(ValueError):
        truth = json.loads(truth) if isinstance(truth, str) else truth
    cases = []
    if isinstance(truth, Mapping):
        inputs, outputs, assertions = (truth.get(name) or [] for name in ("inputs", "outputs", "assert_case"))
        if isinstance(assertions, list) and any(assertions):
            cases = [Case("", None, assertion=str(each)) for each in assertions if each]
        elif isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
            cases = [Case(*pair, truth.get("fn_name")) for pair in zip(inputs, outputs, strict=True)]
    if not cases:
        raise DataError(
            "a program's ground truth must be a JSON object with the lists inputs and outputs, of one length, or with "
            f"the list assert_case, not {truth!r:.60}."
        )
    try:
        return [case._replace(given=_arguments(case.given)) if case.function else case for case in cases[:MOST_CASES]]
    except ValueError as error:
        raise DataError(
            f"with fn_name, an input is a list of arguments, or has one in JSON on each line: {error}"
        ) from None


def score(solution: str, truth: Any, sandbox: Sandbox) -> float:
    """Return the share of the cases that the last block of Python in the solution passes."""
    cases, answer = read_cases(truth), solution.rpartition("</think>")[2].partition("<think>")[0]
    blocks = _BLOCK.findall(re.sub(r"(?<=\S)[ \t]*(```py\w*\r?\n)", r"\n\1", answer))
    named = [code for language, code in blocks if language.lower() in ("python", "python3", "py")]
    if not (programs := named or [code for language, code in blocks if not language]):
        return 0.0
    with ThreadPoolExecutor(min(len(cases), sandbox.concurrency)) as pool:
        return sum(pool.map(lambda case: _passes(programs[-1], case, sandbox), cases)) / len(cases)


def _passes(program: str, case: Case, sandbox: Sandbox) -> bool:
    if not (case.function or case.assertion):
        result = sandbox.run(program, _as_text(case.given))
        return result.outcome == "success" and _lines(result.stdout) == _lines(_as_text(case.expected))
    mark = secrets.token_hex(16)  # So that a program does not pass by exiting before the test.
    calling = _CALLING.format(name=case.function, arguments=json.dumps(case.given), mark=mark)
    test = f"{case.assertion}\nprint({mark!r})" if case.assertion else calling
    # It is compiled apart, as it may begin with a __future__ import. Its own main block does not run.
    result = sandbox.run(
        f"{_PRELUDE}sys.modules['solution'], __name__ = sys.modules[__name__], 'solution'\nexec({program!r})\n{test}"
    )
    _, is_done, returned = result.stdout.rpartition(mark)
    if result.outcome != "success" or not is_done:
        return False
    accepted = [case.expected]
    with suppress(TypeError, ValueError):
        accepted.append(json.loads(case.expected))
    with suppress(ValueError):  # APPS has most results inside a list.
        return bool(case.assertion) or (value := json.loads(returned)) in accepted or [value] == case.expected
    return False


def _arguments(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [json.loads(line) for line in str(given).splitlines() if line.strip()]


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
