"""Finding a model's files, in a folder or on the hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from torch import Tensor

_WEIGHT_FILES = (  # In transformers' order of preference.
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a model's files, which can be read by an index into its first dimension."""

    shape: tuple[int, ...]
    read: Callable[[Any], Tensor]


def model_file(location: str, *names: str) -> Path | None:
    """Return the first of these files that the model has, downloading it if need be.

    None means that the model has none of them. If the hub cannot be reached to find that out, this raises.
    """
    if Path(location).is_dir():
        return next((Path(location, name) for name in names if Path(location, name).is_file()), None)
    unreachable = None
    for name in names:
        try:
            return Path(hub.hf_hub_download(location, name))
        except RemoteEntryNotFoundError:
            pass
        except LocalEntryNotFoundError as error:
            is_known_absent = hub.try_to_load_from_cache(location, name) is hub._CACHED_NO_EXIST
            if not (is_known_absent or hub.is_offline_mode()):
                unreachable = unreachable or error
    if unreachable:
        raise ConnectionError(
            f"the hub does not answer, and {names[0]} is not in the cache. "
            "If the cache holds all of the model's files, set HF_HUB_OFFLINE=1."
        ) from unreachable
    return None


def weight_files(location: str) -> list[Path]:
    """Return the files that hold a model's weights, downloading them if need be."""
    first = model_file(location, *_WEIGHT_FILES)
    if first is None:
        raise FileNotFoundError(f"it has no {_WEIGHT_FILES[0]}, or any other file of weights")
    if first.suffix != ".json":
        return [first]
    try:
        names = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    except (KeyError, ValueError) as error:
        raise ValueError(f"{first.name} is not a JSON index of weights: {error}") from error
    if not Path(location).is_dir():  # Download the shards in parallel, at the index's revision.
        hub.snapshot_download(location, revision=first.parent.name, allow_patterns=names)
    return [first.parent / name for name in names]
