"""Choosing the syntax from a chat template's source, which the plan can do without loading a tokenizer."""

import re
from collections.abc import Mapping
from typing import Any

from hpo.registry import SYNTAXES

AUTO, FORMAT_KEY = "auto", "actor_rollout_ref.rollout.multi_turn.format"


def syntax_name(template: Any, chosen: str = AUTO) -> str:
    """Return `chosen`, or for auto the syntax whose markup the template has. A template with none gets Hermes'."""
    if chosen != AUTO:
        return chosen
    source = "".join(template.values()) if isinstance(template, Mapping) else template or ""
    # Users' come first, so that one can take the place of a built-in one.
    names = [*(name for name in SYNTAXES.names() if name not in SYNTAXES.built_in), *SYNTAXES.built_in]
    return next((name for name in names if re.search(SYNTAXES.get(name).in_template, source)), "hermes")
