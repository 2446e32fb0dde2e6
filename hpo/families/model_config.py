"""What a Hugging Face config says about a model, read as a plain dictionary so that the plan can use it too."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpo.config.worker_schema import ModelSource
from hpo.families.adapter import FAMILIES
from hpo.families.multimodal import is_trained_as_text, split_overrides, text_config
from hpo.families.vision import VISIONS, language_config, takes_images, vision_of

PACKABLE_FAMILIES = FAMILIES.built_in  # Plug-ins may add others to the registry.
WHOLE = "whole_model"
# verl scripts pick an attention kernel through override_config. hpo picks its own.
ATTENTION_CHOICES = ("attn_implementation", "_attn_implementation")


def packing_obstacle(config: Mapping[str, Any]) -> str | None:
    """Return why packing rows together would change this model's results, or None if it is exact."""
    if vision := vision_of(config):
        return vision(config).why_not_packed() or packing_obstacle(language_config(config))
    if adapter := FAMILIES.find(model_type := config.get("model_type")):
        return adapter(config).why_not_packed()
    return f"packing is not known to be exact for {model_type} models"


def image_obstacle(config: Mapping[str, Any], model: ModelSource) -> str | None:
    """Return why the model with this config.json cannot take the images that the run would show it, or None."""
    if not takes_images(config, model):
        return (
            None
            if not model.get("vision")
            else (
                f"hpo cannot show images to {model.path}, which is a {config.get('model_type')} model"
                f"{' with code of its own' * bool(config.get('auto_map') and model.trust_remote_code)}. "
                f"It can to these families: {', '.join(VISIONS.names())}."
            )
        )
    reason = packing_obstacle(with_overrides(config, nested_overrides(config, model.override_config)))
    return reason and f"Images need packed rows, which {model.path} cannot have, because {reason}."


def split_obstacle(config: Mapping[str, Any], ulysses: int, key: str, ring: int = 1) -> str | None:
    """Return why workers cannot split this model's sequences as the role under `key` asks, or None if they can."""
    if reason := packing_obstacle(config):
        return (
            f"Sequence parallelism needs packed rows, and {reason}. "
            f"Set {key}.ulysses_sequence_parallel_size=1 and {key}.ring_attention_size=1."
        )
    config = language_config(config)
    if reason := FAMILIES.get(config["model_type"])(config).why_not_split(ulysses, ring):
        return (
            f"{key}.ulysses_sequence_parallel_size={ulysses} with {key}.ring_attention_size={ring} cannot split this "
            f"model's sequences: {reason.rstrip('.')}."
        )
    if (heads := config.get("num_attention_heads", ulysses)) % ulysses:
        return (
            f"{key}.ulysses_sequence_parallel_size={ulysses} does not divide the model's {heads} attention heads. "
            f"{key}.ring_attention_size has no such limit."
        )
    return None


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `override_config`. Nested settings are merged, so that YaRN keeps the model's own `rope_theta`."""
    merged = dict(config)
    for name, value in overrides.items():
        if name in ATTENTION_CHOICES:
            continue
        if name in ("rope_scaling", "rope_parameters"):
            name = "rope_parameters" if "rope_parameters" in merged else "rope_scaling"
            if value is None:
                value = {"rope_type": "default"}
            elif isinstance(value, Mapping) and "type" in value:  # The older spelling must beat the model's newer one.
                value = {"rope_type": value["type"], **value}
        elif name == "rope_theta" and isinstance(merged.get("rope_parameters"), Mapping):
            name, value = "rope_parameters", {"rope_theta": value}
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = {**merged[name], **value} if both_nested else value
    return merged | _kept_layer_types(config, merged, overrides)


def _kept_layer_types(
    config: Mapping[str, Any], merged: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the kinds of the layers that are left after an override of their number. Their weights decide those."""
    kinds, layers = config.get("layer_types"), merged.get("num_hidden_layers")
    is_cut = "layer_types" not in overrides and isinstance(kinds, list) and isinstance(layers, int)
    return {"layer_types": kinds[:layers]} if kinds and is_cut else {}


def local_model_config(model: ModelSource) -> dict[str, Any] | None:
    """Return the config of the model that trains, with its overrides, or None if it is not on this machine yet.

    For a model that trains with its vision tower, that is the language model's, with the whole one under `WHOLE`.
    """
    if (stored := local_json(model, "config.json")) is None:
        return None
    overrides, trust = model.override_config, {"trust_remote_code": model.trust_remote_code}
    if leaves_towers_out(stored, model):
        stored, overrides = text_config(stored), split_overrides(stored, overrides)[0]
    elif vision_of(stored | trust):
        whole = with_overrides(stored, nested_overrides(stored, overrides))
        return whole | trust if packing_obstacle(whole) else {**language_config(whole), **trust, WHOLE: whole}
    return with_overrides(stored, overrides) | trust


def leaves_towers_out(config: Mapping[str, Any], model: ModelSource) -> bool:
    """Return whether a run builds only the language model of the multimodal model with this config.json."""
    return is_trained_as_text(config, model.trust_remote_code) and not takes_images(config, model)


def nested_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a whole multimodal model's overrides, with those of its language model merged into `text_config`."""
    if not overrides or not isinstance(config.get("text_config"), Mapping):
        return dict(overrides)
    text, rest = split_overrides(config, overrides)
    of_both = {name: value for name, value in text.items() if name in config}
    return rest | of_both | {"text_config": with_overrides(config["text_config"], text)}


def local_file(model: ModelSource, name: str) -> Path | None:
    """Return one of a model's files, or None if that is not on this machine."""
    if model.path is None:
        return None
    if (file := Path(model.path).expanduser() / name).is_file():
        return file
    if is_local_path(model.path):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model.path, name)
    except ValueError:  # The hub does not allow this name.
        return None
    return Path(cached) if isinstance(cached, str) else None


def local_json(model: ModelSource, name: str) -> dict[str, Any] | None:
    """Return the content of one of a model's files, or None if that is not on this machine or is damaged."""
    file = local_file(model, name)
    try:
        stored = file and json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError):  # Loading the model reports a damaged config.
        return None
    return stored if isinstance(stored, dict) else None


def is_local_path(name: str) -> bool:
    """Return whether a name can only be a path, and not `owner/name` on the hub."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists()
