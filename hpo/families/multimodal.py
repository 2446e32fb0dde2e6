"""Multimodal checkpoints that hpo trains as the language model inside them.

Such a checkpoint has its language model's settings under `text_config`, and its weights under `model.language_model`.
The other modules beside it, such as a vision tower and its projector, are called towers here.
"""

import re
from collections.abc import Mapping
from typing import Any

_TRAINED_AS_TEXT: set[str] = set()
# The settings of the whole checkpoint that also hold for its language model.
_OF_THE_WHOLE = ("architectures", "id2label", "label2id", "problem_type", "quantization_config", "eos_token_id")
_UNLESS_STATED = ("tie_word_embeddings", "pad_token_id", "dtype", "torch_dtype")


def train_as_text(*model_types: str) -> None:
    """Declare that on text, these multimodal models compute what their language model computes alone."""
    _TRAINED_AS_TEXT.update(model_types)


def is_trained_as_text(config: Mapping[str, Any], trust_remote_code: bool = False) -> bool:
    """Return whether this config.json is of a multimodal model from which hpo takes only the language model."""
    if str(config.get("model_type")) not in _TRAINED_AS_TEXT or not isinstance(config.get("text_config"), Mapping):
        return False
    # transformers has token classifiers for the whole models only.
    scores_tokens = any(name.endswith("ForTokenClassification") for name in config.get("architectures") or ())
    return not scores_tokens and not (trust_remote_code and config.get("auto_map"))


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that the language model would have as a checkpoint of its own."""
    defaults, shared = (
        {name: config[name] for name in names if config.get(name) is not None}
        for names in (_UNLESS_STATED, _OF_THE_WHOLE)
    )
    stated = {name: value for name, value in config["text_config"].items() if value is not None or name not in defaults}
    return {"model_type": f"{config['model_type']}_text"} | defaults | stated | shared


def split_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the overrides of the language model, with or without `text_config` before them, and those of the rest."""
    of_text = {*config["text_config"], *_OF_THE_WHOLE, *_UNLESS_STATED}
    nested = overrides.get("text_config")
    flat = {
        name: value for name, value in overrides.items() if name != "text_config" or not isinstance(nested, Mapping)
    }
    rest = {name: value for name, value in flat.items() if name in config.keys() - of_text - {"text_config"}}
    text = {name: value for name, value in flat.items() if name not in rest}
    return text | (dict(nested) if isinstance(nested, Mapping) else {}), rest


def short_name(name: str) -> str:
    """Return what the language model by itself calls a weight or a module of the multimodal model."""
    return re.sub(r"(^|\.)language_model\.", r"\1", name, count=1)


def long_name(name: str) -> str:
    """Return what the multimodal model calls a weight or a module of the language model. The head keeps its name."""
    return re.sub(r"^model\.", "model.language_model.", name)


def is_in_a_tower(name: str) -> bool:
    """Return whether a weight of the multimodal model lies beside its language model."""
    return name.startswith("model.") and not name.startswith("model.language_model.")
