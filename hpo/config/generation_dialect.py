"""How `hpo generate` reads its keys."""

from typing import Any

from hpo.config.dialect import Dialect
from hpo.config.generation_schema import GenerationConfig
from hpo.errors import ConfigError

_ROLLOUT = "actor_rollout_ref.rollout"


class GenerationDialect(Dialect):
    schema = GenerationConfig

    def adjusted(self, values: dict[str, Any]) -> dict[str, Any]:
        """Accept a temperature of 0, which training cannot have. Choosing among one token is just as greedy."""
        if values.get(f"{_ROLLOUT}.temperature") != 0:
            return values
        if values.get(f"{_ROLLOUT}.n", 1) != 1:
            raise ConfigError(f"{_ROLLOUT}.temperature=0 gives the same sample each time, so it needs {_ROLLOUT}.n=1.")
        return values | {f"{_ROLLOUT}.temperature": 1.0, f"{_ROLLOUT}.top_k": 1}
