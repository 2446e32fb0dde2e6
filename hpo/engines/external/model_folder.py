"""The folder from which an engine reads its model."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpo.checkpoint.exporting import describe_text_model, write_weights
from hpo.config.worker_schema import ModelSource
from hpo.engines.external.loader_quirks import heads_by_kind
from hpo.errors import ConfigError
from hpo.models.loading import multimodal_config, stored_tensors, unpacked_quantisation
from hpo.models.weight_reader import WeightReader

_KEPT_SECONDS = 7 * 24 * 3600  # An engine reads its folder only while it starts, and each start writes it again.


def needs_conversion(source: ModelSource) -> bool:
    """Return whether the model's files are not those of the model that trains, which is the one that engines run."""
    return bool(multimodal_config(source) or unpacked_quantisation(source))


def write_model(skeleton: Any, source: ModelSource, folder: Path, with_weights: bool, engine: str = "vllm") -> None:
    """Write the engine's model folder from the trainer's config, so that `override_config` applies to both."""
    describe_text_model(skeleton, source, folder)
    # Clear the end tokens and sampling defaults, which an engine would otherwise apply to every request.
    (folder / "generation_config.json").write_text("{}")
    config = json.loads((folder / "config.json").read_text())
    config |= {"eos_token_id": None, "architectures": [type(skeleton).__name__]}
    if "text_config" in config:
        config["text_config"]["eos_token_id"] = None
    config |= heads_by_kind(skeleton.config) if engine == "sglang" else {}
    (folder / "config.json").write_text(json.dumps(config))
    if with_weights and needs_conversion(source):
        (converted := folder / "converted").mkdir()
        read = WeightReader(source, skeleton).read
        write_weights(skeleton, source, ((name, read(name)) for name in stored_tensors(skeleton)), converted)
        for file in converted.iterdir():
            (folder / file.name).symlink_to(file.resolve())
    elif with_weights:
        from huggingface_hub import snapshot_download

        stored = Path(str(source.path)).expanduser()
        stored = (
            stored if stored.is_dir() else Path(snapshot_download(str(source.path), allow_patterns="*.safetensors*"))
        )
        if not (files := list(stored.glob("*.safetensors*"))):
            raise ConfigError(
                f"{source.path} has no safetensors files. Set actor_rollout_ref.rollout.load_format=dummy."
            )
        for file in files:
            (folder / file.name).symlink_to(file.resolve())


def copy_to_stable_path(folder: Path, replica: int, with_tokenizer: bool = False) -> Path:
    """Copy a model's folder to a path that depends on its content, since the path is in vLLM's compile cache key.

    Each replica gets its own path and cache entry, because replicas start together and vLLM writes some of an entry's
    files in place. The tokenizer is large, and only a run with images needs it and the processor.
    """
    files = sorted(file for file in folder.iterdir() if _is_read_by_vllm(file) or (with_tokenizer and file.is_file()))
    content = [(file.name, str(file.readlink()) if file.is_symlink() else file.read_bytes()) for file in files]
    root = _vllm_cache_root() / f"hpo-models-{os.getuid()}"
    stable = root / f"{hashlib.sha256(repr(content).encode()).hexdigest()[:16]}-{replica}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # Private, because a model's own code is run from here.
        stable.mkdir(exist_ok=True)
        # Another job may be reading the same files, so replace each one atomically with an identical copy.
        with tempfile.TemporaryDirectory(dir=root) as staging:
            for file in files:
                Path(shutil.copy(file, staging, follow_symlinks=False)).replace(stable / file.name)
    except OSError as error:
        raise ConfigError(f"Cannot write to vLLM's cache: {error}. Set VLLM_CACHE_ROOT to another folder.") from error
    _remove_unused(root)
    return stable


def _is_read_by_vllm(file: Path) -> bool:
    return file.is_symlink() or file.suffix == ".py" or file.name in ("config.json", "generation_config.json")


def _vllm_cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    return Path(os.environ.get("VLLM_CACHE_ROOT") or default).expanduser().absolute()


def _remove_unused(root: Path) -> None:
    for folder in root.iterdir():
        with suppress(OSError):  # Another replica may be removing it too.
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(folder)
