"""Scorers for answers that are plain numbers."""

import re

_MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_DECIMAL = re.compile(r"([+-]?)([0-9]+)(?:\.([0-9]+))?")


def canonical(answer: str) -> str:
    """Return one spelling for equal decimal numbers, such as 033, 33 and 33.0. Any other text stays as it is."""
    if not (found := _DECIMAL.fullmatch(answer.strip())):
        return answer
    digits = f"{found[2].lstrip('0') or '0'}.{found[3] or ''}".rstrip("0").removesuffix(".")
    return f"-{digits}" if found[1] == "-" and digits != "0" else digits


def gsm8k_score(solution: str, truth: str) -> float:
    """Return 1 if the last `#### number` in the final 300 characters, without its commas, equals the truth."""
    return float((answer := marked_number(solution)) is not None and canonical(answer) == canonical(truth))


def marked_number(solution: str) -> str | None:
    found = _MARKED_NUMBER.findall(solution[-300:])
    return found[-1].replace(",", "") if found else None


def last_number_score(solution: str, truth: str) -> float:
    return float([*map(canonical, _NUMBER.findall(solution)[-1:])] == [canonical(truth)])
