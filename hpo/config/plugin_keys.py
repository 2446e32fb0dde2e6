"""Keys that a user adds for a plug-in of their own, as `+algorithm.quantile=0.7` does under verl."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from hpo.registry import ADVANTAGE_ESTIMATORS, POLICY_LOSSES

_LOSS = "actor_rollout_ref.actor.policy_loss"
_AS_GOOD_AS_A_TYPO = 0.85  # In difflib's measure of likeness.


def home_of(name: str, values: Mapping[str, Any], known: Collection[str]) -> str | None:
    """Return the dictionary that takes this unknown key, or None if no plug-in could read it or it looks misspelt."""
    group, _, leaf = name.rpartition(".")
    siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == group]
    if difflib.get_close_matches(leaf, siblings, 1, _AS_GOOD_AS_A_TYPO) or any(k.startswith(f"{name}.") for k in known):
        return None
    if group == "algorithm" and values.get("algorithm.adv_estimator", "gae") not in ADVANTAGE_ESTIMATORS.built_in:
        return "algorithm.adv_kwargs"
    if group == _LOSS and values.get(f"{_LOSS}.loss_mode", "vanilla") not in POLICY_LOSSES.built_in:
        return f"{_LOSS}.kwargs"
    if group == "data" and (values.get("data.custom_cls.path") or values.get("data.sampler.class_path")):
        return "data.custom_kwargs"
    return None
