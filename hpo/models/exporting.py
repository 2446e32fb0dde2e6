"""Writing Hugging Face folders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from hpo.config.worker_schema import ModelSource
from hpo.errors import CheckpointError
from hpo.models.loading import load_skeleton, load_tokenizer, stored_tensors

DESCRIPTION_FOLDER = "config"  # Within a checkpoint's actor.


def describe_model(model: Any, source: ModelSource, folder: Path) -> None:
    """Write everything but the weights: the config with its overrides, the tokenizer, and any code of the model."""
    folder.mkdir(parents=True, exist_ok=True)
    if model._auto_class is not None:
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    # Not `save_pretrained`, which refuses some settings that transformers loads, such as a temperature alone.
    model.generation_config.to_json_file(folder / transformers.utils.GENERATION_CONFIG_NAME)
    load_tokenizer(source).save_pretrained(folder)


def export_model(source: ModelSource, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write the model that `source` describes, with these weights, for `AutoModelForCausalLM.from_pretrained`."""
    model = load_skeleton(source, next(iter(weights.values())).dtype)
    places = stored_tensors(model)
    if differing := {(n, w.shape) for n, w in weights.items()} ^ {(n, w.shape) for n, w in places.items()}:
        raise CheckpointError(f"The weights are not those of {source.path}'s model: {min(differing)[0]} differs.")
    for name, place in places.items():  # In place, so that a tied weight stays one.
        whole = weights[name]
        torch.utils.swap_tensors(
            place, torch.nn.Parameter(whole) if isinstance(place, torch.nn.Parameter) else whole[...]
        )
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    model.save_pretrained(folder)
    model.generation_config = generation
    describe_model(model, source, folder)
