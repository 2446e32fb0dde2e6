"""The towers of a multimodal model that trains as its language model. They go into exports as they were published."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from hpo.config.worker_schema import ModelSource
from hpo.families.multimodal import is_in_a_tower, short_name
from hpo.models.loading import multimodal_config
from hpo.models.weight_reader import tensors_in_files

_FILE = "towers.safetensors"


def tower_weights(source: ModelSource) -> dict[str, Tensor]:
    """Return the memory-mapped towers of a model, or of a checkpoint's description of it. A text model has none."""
    if multimodal_config(source) is None:
        return {}
    if (kept := Path(str(source.path), _FILE)).is_file():
        return load_file(kept)
    tensors = tensors_in_files(source)
    return {name: each.read(...) for name, each in tensors.items() if is_in_a_tower(name)}


def keep_towers(source: ModelSource, folder: Path) -> None:
    """Copy the towers to a checkpoint's description of the model, so that it exports without the first model."""
    if multimodal_config(source) is not None:
        save_file({name: each.contiguous() for name, each in tower_weights(source).items()}, folder / _FILE)


def without_towers(names: Mapping[str, object]) -> dict[str, str]:
    """Return the names that a checkpoint's tensors have in training now, each with the name that it is stored under.

    An earlier release trained some multimodal models whole. Its checkpoints have long names, and hold the towers.
    """
    towers = {name for name in names if _is_of_a_tower(name)} if any(".language_model." in n for n in names) else ()
    return {short_name(name): name for name in names if name not in towers}


def _is_of_a_tower(stored: str) -> bool:
    return stored.startswith("model.") and ".language_model." not in stored and not stored.startswith("model.lm_head.")
