"""Exporting a checkpoint as a Hugging Face folder, whatever the number of ranks that wrote it."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from hpo import atomic
from hpo.checkpoint.checkpoints import check_files, latest_in, read_state
from hpo.checkpoint.exporting import DESCRIPTION_FOLDER, export_model
from hpo.checkpoint.shard_files import ShardReader, open_shards
from hpo.checkpoint.towers import tower_weights, without_towers
from hpo.config.worker_schema import DTYPES, ModelConfig
from hpo.errors import CheckpointError, ConfigError
from hpo.families.vision import VISION_KEY
from hpo.models.loading import load_model_config, load_skeleton, multimodal_config
from hpo.models.lora import ADAPTER_FOLDER, adaptations, add_adapter, base_weights
from hpo.models.weight_fingerprint import fingerprint_of, fingerprints_differ
from hpo.models.weight_reader import WeightReader


def export_checkpoint(
    checkpoint: Path,
    out: Path,
    adapter_only: bool = False,
    base_model: str | None = None,
    trust_remote_code: bool = False,
    dtype: str = "auto",
) -> Path:
    """Export a `global_step_N` folder, its `actor` folder or a run's latest checkpoint. Return the step's folder."""
    checkpoint = latest_in(checkpoint) or (checkpoint.parent if checkpoint.name == "actor" else checkpoint)
    actor = checkpoint / "actor"
    state = read_state(checkpoint, "export")
    if "model" not in state.contents:
        raise CheckpointError(f"Cannot export {checkpoint}: its save_contents had no model.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} exists and is not an empty folder.")
    check_files(checkpoint, state, ["model"])
    vision = state.settings.get(VISION_KEY) == "True" or None  # If so, it has trained a multimodal model whole.
    adapter, source = (
        actor / ADAPTER_FOLDER,
        ModelConfig(str(actor / DESCRIPTION_FOLDER), trust_remote_code, vision=vision),
    )
    if (adapter_only or base_model) and not adapter.is_dir():
        raise CheckpointError(f"{checkpoint} was not trained with LoRA, so it has no adapter and no base model.")
    if adapter_only and dtype != "auto":
        raise ConfigError("--dtype is for a whole model. An adapter is always written in float32.")
    written = _stored_dtype(source) if dtype == "auto" else getattr(torch, DTYPES[dtype])
    try:
        with atomic.write_folder(out.resolve()) as folder:
            if adapter_only:
                shutil.copytree(adapter, folder, dirs_exist_ok=True)
            elif adapter.is_dir():
                _export_merged(source, adapter, base_model, state.origins.get("actor", {}), folder, written)
            else:
                with open_shards(actor / "model") as files:
                    _export_shards(source, files, folder, written)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot export {checkpoint} to {out}: {error}") from error
    return checkpoint


def _export_shards(source: ModelConfig, files: ShardReader, folder: Path, dtype: torch.dtype) -> None:
    stored = without_towers(files.shapes) if multimodal_config(source) else {name: name for name in files.shapes}
    weights = ((name.removeprefix("model."), files.read(stored[name])) for name in sorted(stored))
    towers = {name.removeprefix("model."): files.read(name) for name in files.shapes.keys() - stored.values()}
    export_model(source, weights, folder, dtype, towers or None)


def _export_merged(
    source: ModelConfig, adapter: Path, base_model: str | None, origin: dict[str, int], folder: Path, dtype: torch.dtype
) -> None:
    path = base_model or json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    base, stored = replace(source, path=path, lora_adapter_path=str(adapter)), _stored_dtype(source)
    try:
        load_model_config(base)
        reader = WeightReader(base, model := load_skeleton(source, stored))
    except ConfigError as error:
        raise ConfigError(f"{error}\nIf the base model has moved, name it with --base-model.") from error
    if fingerprints_differ(origin, fingerprint_of(model, reader.read)):
        raise CheckpointError(f"{path} is not the model that {adapter} was trained on. Name that with --base-model.")
    add_adapter(model, base, seed=0)
    export_model(source, _merged(model, reader, dtype), folder, dtype, tower_weights(base))


def _merged(model: Any, reader: WeightReader, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    changes = adaptations(model)
    for name, place in base_weights(model).items():
        weight = reader.read(name).to(place.dtype)  # Use the dtype that the weight had in training.
        yield name, changes[name].merge(weight, ..., dtype) if name in changes else weight


def _stored_dtype(source: ModelConfig) -> torch.dtype:
    return load_model_config(source).dtype or torch.float32
