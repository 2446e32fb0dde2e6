"""Finding out what a real run's parts are, before its plan is resolved. A dry run does without."""

from contextlib import suppress
from pathlib import Path

from hpo.config.schema import Config
from hpo.config.validation import missing_settings, unknown_parts, validate
from hpo.errors import ConfigError
from hpo.families.model_config import is_local_path, local_model_config
from hpo.plan.roles import roles_with_models
from hpo.plugins import import_plugins, names_a_file
from hpo.registry import ADVANTAGE_ESTIMATORS, POLICY_LOSSES


def learn_about_parts(config: Config) -> None:
    """Import the plug-ins, whose traits decide the roles and passes, and fetch the configs of the hub's models."""
    if any(names_a_file(source) and not Path(source).expanduser().is_file() for source in config.plugins):
        return  # The preflight check names it, together with whatever else is missing.
    import_plugins(config.plugins)
    if unknown := list(unknown_parts(config)):
        raise ConfigError("\n".join(unknown))
    ADVANTAGE_ESTIMATORS.load(config.algorithm.adv_estimator)
    POLICY_LOSSES.load(config.actor_rollout_ref.actor.policy_loss.loss_mode)
    if missing := list(missing_settings(config)):
        raise ConfigError("\n".join(missing))
    validate(config)
    for model in (role.model(config) for role in roles_with_models(config)):
        if model.path and not is_local_path(model.path) and local_model_config(model) is None:
            from huggingface_hub import hf_hub_download

            with suppress(Exception):  # Loading the model reports what is wrong.
                hf_hub_download(model.path, "config.json")
