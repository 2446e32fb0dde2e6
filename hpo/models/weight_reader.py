"""Reading any rows of a Hugging Face model's weights, without loading the others."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict

from hpo.config.worker_schema import ModelSource
from hpo.errors import ConfigError
from hpo.families.multimodal import is_in_a_tower, short_name
from hpo.models.dequantising import dequantised
from hpo.models.loading import (
    loading_part,
    missing_weights,
    multimodal_config,
    stored_config,
    stored_tensors,
    unpacked_quantisation,
)
from hpo.models.model_files import LazyTensor, weight_files
from hpo.runtime.tensor_files import mapped_tensor, row_blocks, shapes_in


def tensors_in_files(source: ModelSource) -> dict[str, LazyTensor]:
    """Return a model's tensors by their names in its files. Weights in FP8 or MXFP4 are unpacked as they are read."""
    quantisation = unpacked_quantisation(source)
    with loading_part(source, "weights") as arguments:
        files = weight_files(arguments["pretrained_model_name_or_path"])
        tensors = {key: each for path in files for key, each in _contents(path).items()}
        return dequantised(tensors, quantisation) if quantisation else tensors


class WeightReader:
    """A reader of weights by their names in `skeleton`, which gives the values that transformers would load."""

    def __init__(self, source: ModelSource, skeleton: Any) -> None:
        self._source = source
        in_files = tensors_in_files(source)
        if multimodal_config(source):
            in_files = {short_name(key): each for key, each in in_files.items() if not is_in_a_tower(key)}
        self.draft_weights = _draft_weights(in_files, stored_config(source))
        with loading_part(source, "weights"):
            found = _as_in_model(in_files, skeleton)
        self._weights: dict[str, LazyTensor] = {}
        names_of = defaultdict[int, list[str]](list)  # A tied weight has several names, and a file may use any of them.
        for name, tensor in skeleton.state_dict(keep_vars=True).items():
            names_of[id(tensor)] += [name] * (name in found)
        missing, optional = [], skeleton._keys_to_ignore_on_load_missing or ()
        for name, tensor in stored_tensors(skeleton).items():
            if names := names_of[id(tensor)]:
                self._check(tensor, {each: found[each] for each in names})
                self._weights[name] = found[names[0]]
            elif not tensor.is_meta and any(re.search(pattern, name) for pattern in optional):
                self._weights[name] = LazyTensor(tuple(tensor.shape), tensor.__getitem__)
            else:
                missing.append(name)
        if missing:
            raise missing_weights(source, missing)

    def _check(self, wanted: Tensor, by_name: dict[str, LazyTensor]) -> None:
        (name, first), *tied = by_name.items()
        if first.shape != wanted.shape:
            raise ConfigError(
                f"Cannot load the weights of {self._source.path}: {name} has the shape {first.shape}, "
                f"and the model's config asks for {tuple(wanted.shape)}."
            )
        for other_name, other in tied:
            rows, _ = next(row_blocks(first.shape))
            if not first.read(rows).equal(other.read(rows)):
                raise ConfigError(
                    f"The config of {self._source.path} ties {other_name} to {name}, and its files hold different "
                    "values for them. Set override_config.tie_word_embeddings=false."
                )

    def read(self, name: str, rows: Any = ...) -> Tensor:
        """Return these rows in the file's dtype. They may be memory-mapped, so copy them to keep them."""
        with loading_part(self._source, "weights"):
            return self._weights[name].read(rows)


def _draft_weights(names: Iterable[str], config: Mapping[str, Any]) -> list[str]:
    """Return the weights for multi-token prediction, which lie under `mtp` or in layers after the model's last."""
    layers = config.get("num_hidden_layers")
    prefixes = ("mtp.", f"model.layers.{layers}.") if config.get("num_nextn_predict_layers") else ("mtp.",)
    return [name for name in names if name.startswith(prefixes)]


def _contents(path: Path) -> dict[str, LazyTensor]:
    if path.suffix == ".safetensors":
        return {key: LazyTensor(shape, partial(_read_rows, path, key)) for key, shape in shapes_in(path).items()}
    return {key: LazyTensor(tuple(each.shape), each.__getitem__) for key, each in load_state_dict(str(path)).items()}


def _read_rows(path: Path, key: str, rows: Any) -> Tensor:
    return mapped_tensor(path, key)[rows]


def _as_in_model(in_files: dict[str, LazyTensor], model: Any) -> dict[str, LazyTensor]:
    """Apply transformers' rules for the family, which rename some tensors and fuse or split others."""
    rules, places = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, conversions.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, conversions.WeightConverter)]
    found, inputs = {}, defaultdict[str, dict[str, list[LazyTensor]]](dict)
    for key in sorted(in_files, key=conversions.dot_natural_key):
        name, pattern = conversions.rename_source_key(key, renamings, converters, model.base_model_prefix, places)
        if name not in places:  # Either the model does not use this tensor, or it is saved under its final name.
            name, pattern = key, None
        if pattern is None:
            found[name] = in_files[key]
        else:
            inputs[name].setdefault(pattern, []).append(in_files[key])
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    latest: dict[_Conversion, dict[str, Tensor]] = {}
    for name, by_pattern in inputs.items():
        found |= _Conversion(model, name, converter_of[next(iter(by_pattern))], by_pattern, latest).outputs()
    return found


@dataclass(frozen=True, eq=False)
class _Conversion:
    """A conversion that builds some of the model's weights from some of the files' tensors."""

    model: Any
    first_name: str
    converter: Any
    inputs: dict[str, list[LazyTensor]]
    latest: dict["_Conversion", dict[str, Tensor]]  # A shared cache of the last full conversion, for its later rows.

    def outputs(self) -> dict[str, LazyTensor]:
        shaped = self._run(lambda each: torch.empty(each.shape, device="meta"))
        return {name: LazyTensor(tuple(each.shape), partial(self._read, name)) for name, each in shaped.items()}

    def _read(self, name: str, rows: Any) -> Tensor:
        if rows is not ... and self._has_one_row_per_expert():
            return self._run(lambda each: each.read(...), rows)[name]
        if self not in self.latest:
            self.latest.clear()
            self.latest[self] = self._run(lambda each: each.read(...))
        return self.latest[self][name][rows]

    def _has_one_row_per_expert(self) -> bool:
        first, *rest = self.converter.operations
        stacks = type(first) is conversions.MergeModulelist and first.dim == 0
        return stacks and all(type(step) is conversions.Concatenate and step.dim > 0 for step in rest)

    def _run(self, read: Callable[[LazyTensor], Tensor], experts: slice = slice(None)) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for pattern, tensors in self.inputs.items():
            converter.collected_tensors[pattern] = [read(each) for each in tensors[experts]]
        results = converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
