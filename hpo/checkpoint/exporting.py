"""Writing Hugging Face folders."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from hpo.checkpoint.towers import keep_towers, tower_weights
from hpo.config.worker_schema import ModelSource
from hpo.errors import CheckpointError
from hpo.families.multimodal import long_name
from hpo.families.vision import VISIONS, takes_images
from hpo.models.gathering import fill_in_order
from hpo.models.image_processing import processor_template
from hpo.models.loading import (
    load_skeleton,
    load_tokenizer,
    loading_part,
    multimodal_config,
    stored_config,
    stored_tensors,
)
from hpo.models.lora import has_adapter
from hpo.models.model_files import model_file
from hpo.runtime.tensor_files import byte_blocks, file_header

DESCRIPTION_FOLDER = "config"  # The folder for the model's config and tokenizer, inside a checkpoint's `actor`.
_FILE_BYTES = 5 * 10**9
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_SAME_IN_THE_WHOLE = ("dtype", "tie_word_embeddings", "eos_token_id", "transformers_version")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
NamedWeights = Iterable[tuple[str, Tensor]]


def describe_model(model: Any, source: ModelSource, folder: Path) -> None:
    """Write all that an export needs besides the trained weights."""
    describe_text_model(model, source, folder)
    _describe_as_published(source, folder)
    if not has_adapter(model):  # The export of an adapter reads the base model in any case.
        keep_towers(source, folder)


def _describe_as_published(source: ModelSource, folder: Path) -> None:
    """Put a language model's description back into that of its multimodal model, if it came from one."""
    if "vision_config" in (stored := stored_config(source)):
        copy_processor(source, folder)
        if takes_images(stored, source) and (template := processor_template(source)):
            # The tokenizer has just written its own template to this file, which a processor would then prefer.
            (folder / transformers.utils.CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")
    if (whole := multimodal_config(source)) is None:
        return
    text = json.loads((folder / "config.json").read_text())
    text.pop("architectures", None)
    shared = {name: text[name] for name in _SAME_IN_THE_WHOLE if name in text}
    kept = {
        name: value for name, value in whole.items() if name not in ("quantization_config", "torch_dtype", "auto_map")
    }
    (folder / "config.json").write_text(json.dumps(kept | shared | {"text_config": text}, indent=2))


def copy_processor(source: ModelSource, folder: Path) -> None:
    with loading_part(source, "processor") as arguments:
        for name in _PROCESSOR_FILES:
            if file := model_file(arguments["pretrained_model_name_or_path"], name):
                shutil.copyfile(file, folder / name)


def _describe_without_draft(folder: Path) -> None:
    """Stop the config from promising layers for multi-token prediction, which an engine would look for."""
    config = json.loads((folder / "config.json").read_text())
    config |= {name: 0 for name in _DRAFT_LAYERS if config.get(name)}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def describe_text_model(model: Any, source: ModelSource, folder: Path) -> None:
    """Write the config of the model that trains, with its overrides, the tokenizer, and any code of the model."""
    folder.mkdir(parents=True, exist_ok=True)
    if model._auto_class is not None:
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    # Avoid `save_pretrained`, which refuses some settings that transformers loads, such as a temperature alone.
    model.generation_config.to_json_file(folder / transformers.utils.GENERATION_CONFIG_NAME)
    load_tokenizer(source).save_pretrained(folder)


def export_model(
    source: ModelSource,
    weights: Mapping[str, Tensor] | NamedWeights,
    folder: Path,
    dtype: torch.dtype = torch.float32,
    towers: Mapping[str, Tensor] | None = None,
) -> None:
    """Write the model that `source` describes, with these weights, for `AutoModelForCausalLM.from_pretrained`.

    A multimodal model is written whole, with its `towers`, which are those of `source` by default.
    """
    model = load_skeleton(source, dtype)
    model.config.architectures = [type(model).__name__]
    describe_text_model(model, source, folder)
    _describe_without_draft(folder)
    _describe_as_published(source, folder)
    if multimodal_config(source) is None:
        towers = None
    elif towers is None:
        towers = tower_weights(source)
    write_weights(model, source, weights.items() if isinstance(weights, Mapping) else weights, folder, towers)


def published_weights(model: Any, tensors: dict[str, Tensor], for_transformers: bool = False) -> dict[str, Tensor]:
    """Return weights with the names and the layouts of the family's published files, which the engines expect."""
    stored = revert_weight_conversion(model, tensors)
    if (adapter := VISIONS.parts.get(model.config.model_type)) is None:
        return stored
    published = {}
    for name, tensor in stored.items():
        new_name, changed = adapter({}).as_published(name, tensor)
        # transformers tells a transposed weight only by its shape.
        published[new_name] = tensor if for_transformers and changed.shape == tensor.shape else changed
    return published


def write_weights(
    model: Any, source: ModelSource, weights: NamedWeights, folder: Path, towers: Mapping[str, Tensor] | None = None
) -> None:
    """Write the weights of a skeleton as they arrive, so that only one layer's are held at a time.

    With `towers`, the files are those of the multimodal model around it.
    """

    def as_in_files(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        stored = published_weights(model, tensors, for_transformers=True)
        return stored if towers is None else {long_name(name): tensor for name, tensor in stored.items()}

    places = {name: each.detach().to("meta") for name, each in stored_tensors(model).items()}
    positions = _start_files({**as_in_files(places), **(towers or {})}, folder)
    # Some families' files hold several weights of a layer as one tensor, or one weight as several.
    layers = groupby(_fitted(weights, places, source), key=lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0]))
    for tensors in chain((as_in_files(dict(layer)) for _, layer in layers), [towers or {}]):
        for name, tensor in tensors.items():
            path, start = positions.pop(name)
            with path.open("r+b") as file:
                file.seek(start)
                file.writelines(byte_blocks(tensor))
    if positions:
        raise CheckpointError(f"The weights are not those of {source.path}'s model: {min(positions)} is missing.")


def _fitted(weights: NamedWeights, places: Mapping[str, Tensor], source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if name not in places or weight.shape != places[name].shape:
            raise CheckpointError(f"The weights are not those of {source.path}'s model: {name} differs.")
        yield name, weight.detach().to("cpu", places[name].dtype)


def _start_files(tensors: Mapping[str, Tensor], folder: Path) -> dict[str, tuple[Path, int]]:
    """Write the files' headers and their index, and return each tensor's file and byte offset."""
    groups = list(fill_in_order({name: each.nbytes for name, each in tensors.items()}, _FILE_BYTES))
    positions: dict[str, tuple[Path, int]] = {}
    for number, names in enumerate(groups, 1):
        path = folder / f"model{f'-{number:05}-of-{len(groups):05}' * (len(groups) > 1)}.safetensors"
        header, starts = file_header({name: tensors[name] for name in names}, {"format": "pt"})
        path.write_bytes(header)
        positions |= {name: (path, start) for name, start in starts.items()}
    if len(groups) > 1:
        index = {
            "metadata": {"total_size": sum(each.nbytes for each in tensors.values())},
            "weight_map": {name: path.name for name, (path, _) in positions.items()},
        }
        (folder / transformers.utils.SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=1))
    return positions
