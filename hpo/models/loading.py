"""Reading and writing Hugging Face models."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from hpo.config.model_traits import ATTENTION_CHOICES, packing_obstacle, with_overrides
from hpo.config.worker_schema import ModelConfig
from hpo.errors import ConfigError, did_you_mean
from hpo.models import attention

_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters", "rope_theta")


@contextmanager
def _loading(model: ModelConfig, part: str) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `from_pretrained`, and turn its failure into a short message."""
    transformers.utils.logging.disable_progress_bar()
    location = os.path.expanduser(str(model.path))  # noqa: PTH111 (Path would drop a leading "./")
    try:
        yield {"pretrained_model_name_or_path": location, "trust_remote_code": model.trust_remote_code}
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The hub, JSON, safetensors and tokenizers each have error classes of their own.
        raise ConfigError(f"Cannot load the {part} of {model.path}: {error}") from error


def load_tokenizer(model: ModelConfig) -> Any:
    with _loading(model, "tokenizer") as source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # What transformers builds from no files at all.
            raise FileNotFoundError("it has no tokenizer files")
        return tokenizer


def load_model_config(model: ModelConfig) -> Any:
    """The model's config, with `override_config` applied."""
    with _loading(model, "config") as source:
        config = transformers.AutoConfig.from_pretrained(**source)
    stored = config.to_dict()
    for name in model.override_config:
        if name not in _ROPE_SPELLINGS + ATTENTION_CHOICES and not hasattr(config, name):
            raise ConfigError(
                f"override_config.{name}: a {config.model_type} has no such setting.{did_you_mean(name, stored)}"
            )
    if not model.override_config:
        return config
    overrides = {config.attribute_map.get(name, name): value for name, value in model.override_config.items()}
    changed = with_overrides(stored, overrides)
    if "layer_types" not in overrides and any("window" in name or name == "num_hidden_layers" for name in overrides):
        changed.pop("layer_types", None)  # It is derived from these, and would otherwise keep their old values.
    with _loading(model, "overridden config"):
        return type(config).from_dict(changed)


def why_not_packed(model: ModelConfig, config: Any) -> str | None:
    return packing_obstacle(config.to_dict() | {"trust_remote_code": model.trust_remote_code})


def load_model(model: ModelConfig, dtype: torch.dtype, device: torch.device, with_head: bool = True) -> Any:
    """The model in evaluation mode, where it stays: dropout would make a policy differ from itself."""
    config = load_model_config(model)
    packs = why_not_packed(model, config) is None
    loader = transformers.AutoModelForCausalLM if with_head else transformers.AutoModel
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()  # A head that is left out on purpose needs no report.
    try:
        with _loading(model, "weights") as source:
            implementation = attention.IMPLEMENTATION if packs else None
            loaded, report = loader.from_pretrained(
                **source, config=config, dtype=dtype, attn_implementation=implementation, output_loading_info=True
            )
    finally:
        transformers.utils.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"{model.path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return loaded.to(device).eval()


def is_packed(model: Any) -> bool:
    return model.config._attn_implementation == attention.IMPLEMENTATION


def enable_gradient_checkpointing(model: Any) -> None:
    """transformers' own switch acts only in training mode, which would bring dropout with it."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise ConfigError(
            f"{type(model).__name__} has no gradient checkpointing. Set enable_gradient_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)


def recompute_norms(model: Any) -> None:
    """An RMSNorm keeps a second copy of its input for the backward pass, which costs next to nothing to recompute."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_checkpointed, module.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def end_token_ids(model: ModelConfig, tokenizer: Any) -> frozenset[int]:
    """Every token that ends a response. The generation config often lists more than the tokenizer knows."""
    listed = [tokenizer.eos_token_id, getattr(load_model_config(model), "eos_token_id", None)]
    with _loading(model, "generation config") as source:
        try:
            location = source["pretrained_model_name_or_path"]
            listed.append(transformers.GenerationConfig.from_pretrained(location).eos_token_id)
        except OSError:
            pass  # A model need not have one.
    return frozenset(
        token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None
    )


def export_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a folder that `AutoModelForCausalLM.from_pretrained` loads."""
    generation = model.generation_config
    # transformers loads generation configs that it refuses to save, such as a temperature without do_sample.
    model.generation_config = transformers.GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / transformers.utils.GENERATION_CONFIG_NAME)
    tokenizer.save_pretrained(folder)
