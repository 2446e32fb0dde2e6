"""Scorers for answers that are plain numbers."""

import re

_MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")


def gsm8k_score(solution: str, truth: str) -> float:
    """1 if the last `#### number` in the final 300 characters, without its commas, is the truth to the letter."""
    found = _MARKED_NUMBER.findall(solution[-300:])
    return float(bool(found) and found[-1].replace(",", "") == truth)


def last_number_score(solution: str, truth: str) -> float:
    return float(_NUMBER.findall(solution)[-1:] == [truth])
