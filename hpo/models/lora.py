"""LoRA through peft. The adapter goes into the transformers model in place, so that every fast path still applies."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hpo.config.worker_schema import ModelConfig
from hpo.errors import ConfigError, did_you_mean
from hpo.families.model_config import is_local_path
from hpo.models.loading import stored_tensors
from hpo.models.rounding import round_stochastically
from hpo.seeding import derive_seed

ADAPTER_FOLDER = "lora_adapter"
_NAME, _FILE_PREFIX = "default", "base_model.model."  # peft's adapter name, and its prefix for saved weights.
# The names of an expert's layers and of the router, in checkpoints that store each expert separately.
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3", "experts", "gate", "router")
# An adapter that sets one of these is not `weight + scale * B @ A`, or trains more than that.
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)


def add_adapter(model: Any, settings: ModelConfig, seed: int, frozen: Sequence[nn.Module] = ()) -> None:
    """Freeze the model and give it a new adapter, or the saved one. The model may be a skeleton.

    The modules in `frozen` get no adapter.
    """
    import peft  # Imported here, because the import takes a second that runs without LoRA need not spend.

    path = settings.lora_adapter_path and os.path.expanduser(settings.lora_adapter_path)  # noqa: PTH111
    config = _saved_config(path) if path else _new_config(model, settings)
    if frozen and not path:
        config.exclude_modules = _excluding(config.exclude_modules, model, frozen)
    with torch.random.fork_rng(devices=[]):
        try:
            peft.get_peft_model(model, config)
        except ValueError as error:
            raise ConfigError(f"Cannot add LoRA to {settings.path}: {error}") from error
    model.peft_config[_NAME].base_model_name_or_path = _from_anywhere(str(settings.path))
    model.eval()
    body = set(model.base_model.modules())
    for name, layer in _adapted_layers(model).items():
        if type(layer) is not peft.tuners.lora.Linear or layer not in body:
            raise ConfigError(
                f"LoRA cannot be put on {name}. It takes linear layers, and not the embeddings, the head or experts."
            )
    if any(map(_adapted_layers, frozen)):
        raise ConfigError(f"The adapter {path} trains the vision tower, so freeze_vision_tower must be false.")
    _initialise(model, seed)
    if path:
        _load_weights(model, path)


def _excluding(excluded: Any, model: Any, parts: Sequence[nn.Module]) -> str:
    """Return a regex of the layers in these parts, and of those that peft's `exclude_modules` names already."""
    inside = [rf"{re.escape(name)}\..*" for name, module in model.named_modules() if module in parts]
    named = (
        [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded or ())]
    )
    return "|".join(f"(?:{pattern})" for pattern in (*named, *inside))


def _initialise(model: Any, seed: int) -> None:
    """Initialise the adapter on the host, in float32. On a skeleton, peft leaves the adapter without values."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for layer in _adapted_layers(model).values():
            for half in (layer.lora_A, layer.lora_B):
                half.to_empty(device="cpu").float()
            layer.reset_lora_parameters(_NAME, True)


def _from_anywhere(name: str) -> str:
    return str(Path(name).expanduser().absolute()) if is_local_path(name) else name


def _new_config(model: Any, settings: ModelConfig) -> Any:
    from peft import LoraConfig

    linear = {name: type(part) for name, part in model.named_modules() if isinstance(part, nn.Linear | Conv1D)}
    head = model.get_output_embeddings()
    short_names = sorted({name.rpartition(".")[2] for name in linear if model.get_submodule(name) is not head})
    stacked = (name for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name)
    experts, targets = next(stacked, "").rpartition(".")[0], settings.target_modules
    if targets in ("all-linear", ["all-linear"]):
        # List the layers: for a mixture of experts, peft would add the stacked expert weights, which are not layers.
        # peft also maps short names to those weights, so a dense layer or a shared expert needs a longer name.
        # So does one that has the name of a convolution, as in a vision tower.
        of_others = {name.rpartition(".")[2] for name, _ in model.named_modules() if name not in linear}
        shared = {name for name in short_names if name in of_others or (experts and name in _EXPERT_PARTS)}
        longer = {".".join(name.split(".")[-2:]) for name in linear if name.rpartition(".")[2] in shared}
        targets = sorted({*short_names, *longer} - shared)
    for target in targets if isinstance(targets, list) else ():  # peft silently skips a name that matches nothing.
        if any(f".{name}".endswith(f".{target}") for name in linear):
            continue
        problem = f"target_modules: {settings.path} has no linear layer {target}."
        if experts and target.rpartition(".")[2] in _EXPERT_PARTS:
            raise ConfigError(
                f"{problem} It is a mixture of experts, and LoRA cannot be put on the experts ({experts}), which are "
                "stacked tensors, or on their router. Use all-linear, or name only the layers of attention."
            )
        raise ConfigError(problem + did_you_mean(target, short_names))
    alpha = settings.lora_alpha
    return LoraConfig(
        r=settings.lora_rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=targets,
        exclude_modules=settings.exclude_modules or None,
        fan_in_fan_out=Conv1D in linear.values(),
        task_type=None if head is None else "CAUSAL_LM",
    )


def _saved_config(path: str) -> Any:
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(path)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot load the adapter {path}: {error}") from error
    if not isinstance(config, peft.LoraConfig):
        raise ConfigError(f"{path} is a {config.peft_type} adapter, and not LoRA.")
    special = [name for name in _VARIANTS if getattr(config, name, None)] + ["bias"] * (config.bias != "none")
    special += ["init_lora_weights"] * (config.init_lora_weights not in (True, False, "gaussian"))
    if special:
        raise ConfigError(f"{path} sets {special[0]}, and hpo trains plain LoRA only. Merge it into the model first.")
    config.inference_mode, config.task_type, config.base_model_name_or_path = False, None, None
    return config


@torch.no_grad()
def _load_weights(model: Any, path: str) -> None:
    from peft import load_peft_weights

    def within_body(name: str) -> str:  # Strip the prefixes, so that a headless critic can load a policy's adapter.
        return name.removeprefix(_FILE_PREFIX).removeprefix(f"{model.base_model_prefix}.")

    try:
        saved = {within_body(name): weight for name, weight in load_peft_weights(path, device="cpu").items()}
    except Exception as error:  # The hub and safetensors each have error classes of their own.
        raise ConfigError(f"Cannot load the adapter {path}: {error}") from error
    own = {within_body(name): weight for name, weight in adapter_weights(model).items()}
    if differing := {(n, w.shape) for n, w in saved.items()} ^ {(n, w.shape) for n, w in own.items()}:
        raise ConfigError(f"The adapter {path} is for another model: {min(differing)[0]} differs.")
    for name, weight in own.items():
        weight.copy_(saved[name])


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config")


def _adapted_layers(model: Any) -> dict[str, Any]:
    return {name: part for name, part in model.named_modules() if hasattr(part, "base_layer")}


def adapter_weights(model: Any) -> dict[str, Tensor]:
    """Return the adapter's weights, by the names that they have in peft's file."""
    return {
        f"{_FILE_PREFIX}{name}.{half}.weight": getattr(layer, half)[_NAME].weight
        for name, layer in _adapted_layers(model).items()
        for half in ("lora_A", "lora_B")
    }


def adapter_scales(model: Any) -> dict[str, float]:
    return {name: layer.scaling[_NAME] for name, layer in _adapted_layers(model).items()}


def save_adapter(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write a folder that `PeftModel.from_pretrained` loads. `weights` are the gathered `adapter_weights`."""
    model.peft_config[_NAME].save_pretrained(str(folder))
    parts = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    save_file(parts, folder / "adapter_model.safetensors", {"format": "pt"})


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    trained, layers = [weight for weight in model.parameters() if weight.requires_grad], _adapted_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    for weight in trained:  # peft just froze them, but FSDP records in its first forward pass which weights train.
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def base_weights(model: Any) -> dict[str, Tensor]:
    """Return the model's own tensors, without any adapter, by their transformers names."""
    adapter = {id(weight) for weight in adapter_weights(model).values()}
    tensors = stored_tensors(model).items()
    return {name.replace(".base_layer.", "."): each for name, each in tensors if id(each) not in adapter}


class Adaptation(NamedTuple):
    """What an adapter adds to one weight: `scale * up @ down`, or its transpose."""

    down: Tensor
    up: Tensor
    scale: float
    is_transposed: bool
    seed: int

    def merge(self, base: Tensor, rows: Any, dtype: torch.dtype) -> Tensor:
        """Return `base` plus the adapter's change, in `dtype`. `base` holds the given `rows` of the weight.

        Rounding to bfloat16 is stochastic: a base weight is usually exact in it, so a small change would round away.
        """
        left, right = (self.down.T, self.up.T) if self.is_transposed else (self.up, self.down)
        merged = base.float() + left.detach()[rows].float() @ right.detach().float() * self.scale
        if dtype != torch.bfloat16:
            return merged.to(dtype)
        return round_stochastically(merged, self.seed, 0 if rows is ... else rows.start * base.shape[1])


def adaptations(model: Any) -> dict[str, Adaptation]:
    """Return what the adapter adds to each adapted weight, by the weight's name in `base_weights`."""
    found = {}
    for name, layer in _adapted_layers(model).items():
        down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
        found[f"{name}.weight"] = Adaptation(down, up, layer.scaling[_NAME], layer.fan_in_fan_out, derive_seed(name))
    return found
