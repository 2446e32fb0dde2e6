"""Reading Hugging Face models."""

import os
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from hpo.attention import interface as attention
from hpo.config.worker_schema import ModelSource
from hpo.errors import ConfigError, did_you_mean
from hpo.families.model_config import (
    ATTENTION_CHOICES,
    leaves_towers_out,
    nested_overrides,
    packing_obstacle,
    with_overrides,
)
from hpo.families.multimodal import is_trained_as_text, split_overrides, text_config
from hpo.families.vision import Vision, vision_of
from hpo.models.dequantising import can_dequantise
from hpo.models.model_files import model_file
from hpo.parallel.sharding import layers_of
from hpo.runtime.out_of_memory import is_out_of_memory

Head = Literal["tokens", "score", None]
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")


@contextmanager
def loading_part(model: ModelSource, part: str) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `from_pretrained`, and turn its failure into a short message."""
    transformers.utils.logging.disable_progress_bar()
    location = os.path.expanduser(str(model.path))  # noqa: PTH111 (Path would drop a leading "./")
    try:
        yield {"pretrained_model_name_or_path": location, "trust_remote_code": model.trust_remote_code}
    except Exception as error:  # The hub, JSON, safetensors and tokenizers each have error classes of their own.
        if is_out_of_memory(error):
            raise
        raise ConfigError(f"Cannot load the {part} of {model.path}: {error}{_about_own_code(model, error)}") from error


def _about_own_code(model: ModelSource, error: Exception) -> str:
    """Return advice if the model's own code has failed, as code for an older transformers often does."""
    frames = traceback.extract_tb(error.__traceback__)
    if not (model.trust_remote_code and any("transformers_modules" in frame.filename for frame in frames)):
        return ""
    return "\nThe model's own code failed. If transformers knows this family, set trust_remote_code=false."


def load_tokenizer(model: ModelSource) -> Any:
    with loading_part(model, "tokenizer") as source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers builds this from no files at all.
            raise FileNotFoundError("it has no tokenizer files")
        return tokenizer


def stored_config(model: ModelSource) -> dict[str, Any]:
    """Return the model's config.json as it is."""
    with loading_part(model, "config") as source:
        return transformers.PreTrainedConfig.get_config_dict(source["pretrained_model_name_or_path"])[0]


def multimodal_config(model: ModelSource) -> dict[str, Any] | None:
    """Return the config.json of a multimodal model of which only the language model trains, or else None."""
    stored = stored_config(model)
    if not leaves_towers_out(stored, model):
        return None
    return with_overrides(stored, split_overrides(stored, model.override_config)[1])


def unpacked_quantisation(model: ModelSource) -> dict[str, Any] | None:
    """Return the model's `quantization_config`, if it is of a kind that hpo unpacks while it reads the weights."""
    stored = stored_config(model)
    if is_trained_as_text(stored, model.trust_remote_code):
        stored = text_config(stored)
    return stored["quantization_config"] if can_dequantise(stored.get("quantization_config")) else None


def load_model_config(model: ModelSource) -> Any:
    """Load the config of the model that trains, with `override_config` applied.

    That is the language model of some multimodal checkpoints, and the unpacked form of some quantised ones.
    """
    overrides = model.override_config
    with loading_part(model, "config") as source:
        config = transformers.AutoConfig.from_pretrained(**source)
    if whole := multimodal_config(model):
        with loading_part(model, "config"):
            config = type(config.text_config).from_dict(text_config(whole))
        overrides = split_overrides(whole, overrides)[0]
    elif overrides and _vision_adapter(model, config):
        _overridden(model, config.text_config, split_overrides(config.to_dict(), overrides)[0])  # It checks the names.
        overrides = nested_overrides(config.to_dict(), overrides)
    if can_dequantise(getattr(config, "quantization_config", None)):
        del config.quantization_config
    if not model.trust_remote_code and hasattr(config, "auto_map"):
        del config.auto_map  # That code is not used, so an export would name files that it does not have.
    return _overridden(model, config, overrides) if overrides else config


def _overridden(model: ModelSource, config: Any, overrides: Mapping[str, Any]) -> Any:
    stored = config.to_dict()
    for name in overrides:
        if name not in (*_ROPE_KEYS, *ATTENTION_CHOICES, *stored) and not hasattr(config, name):
            raise ConfigError(
                f"override_config.{name}: a {config.model_type} has no such setting.{did_you_mean(name, stored)}"
            )
    overrides = {config.attribute_map.get(name, name): value for name, value in overrides.items()}
    changed = with_overrides(stored, overrides)
    if "layer_types" not in overrides and _outdates_layer_types(stored, overrides):
        changed.pop("layer_types", None)  # transformers then derives them again.
    with loading_part(model, "overridden config"):
        return type(config).from_dict(changed)


def _outdates_layer_types(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> bool:
    """Return whether the overrides add layers, or change which layers have a window and not only how long it is."""
    windows = {name for name in overrides if "window" in name}
    if stored.get("sliding_window") and overrides.get("sliding_window"):
        windows.remove("sliding_window")
    layers = overrides.get("num_hidden_layers")
    return bool(windows) or (isinstance(layers, int) and layers > len(stored.get("layer_types") or ()))


def _vision_adapter(model: ModelSource, config: Any) -> type[Vision] | None:
    return vision_of({**vars(config), "model_type": config.model_type, "trust_remote_code": model.trust_remote_code})


def class_with_lm_head(config: Any) -> Any:
    """Return transformers' auto class for a policy. Most vision families have none among the causal models."""
    is_whole = _vision_adapter(ModelSource(trust_remote_code=True), config)  # Unused code has left the config already.
    return transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM


def why_not_packed(model: ModelSource, config: Any) -> str | None:
    return packing_obstacle(config.to_dict() | {"trust_remote_code": model.trust_remote_code})


def head_sizes(config: Any) -> tuple[int, int, int]:
    """Return the number of query heads, the number of key heads, and the size of one head."""
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, key_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


def own_device(kind: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device("cpu")


def scores_each_token(config: Any) -> bool:
    return any(name.endswith("ForTokenClassification") for name in config.architectures or ())


def has_score_head(config: Any) -> bool:
    is_classifier = any(name.endswith("Classification") for name in config.architectures or ())
    return is_classifier and config.num_labels == 1


def _how_to_build(model: ModelSource, head: Head) -> tuple[Any, Any, Any]:
    """Return the class that builds the model, the model's config, and the name of its attention implementation."""
    config = load_model_config(model)
    scorer = "AutoModelForTokenClassification" if scores_each_token(config) else "AutoModelForSequenceClassification"
    loader = class_with_lm_head(config) if head == "tokens" else getattr(transformers, scorer if head else "AutoModel")
    if why_not_packed(model, config) is None:
        beside_tower = {"": "sdpa", "vision_config": "sdpa", "text_config": attention.IMPLEMENTATION}
        return loader, config, beside_tower if _vision_adapter(model, config) else attention.IMPLEMENTATION
    # transformers' default, SDPA, has no soft cap on the scores. For sinks it chooses eager attention by itself.
    return loader, config, "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def load_skeleton(model: ModelSource, dtype: torch.dtype, head: Head = "tokens") -> Any:
    """Build the model with its weights on the meta device, where they take no memory. Its buffers are real."""
    from accelerate import init_empty_weights

    loader, config, implementation = _how_to_build(model, head)
    with loading_part(model, "architecture"), init_empty_weights(include_buffers=False):
        skeleton = loader.from_config(
            config, dtype=dtype, attn_implementation=implementation, trust_remote_code=model.trust_remote_code
        )
    skeleton.tie_weights()  # Moving each weight to the meta device has untied them.
    # Keep buffers such as a router's bias in float32, as `from_pretrained` does.
    for name, buffer in skeleton.named_buffers():
        if buffer.is_floating_point() and any(part in name for part in skeleton._keep_in_fp32_modules_strict or ()):
            buffer.data = buffer.data.float()
    if head == "tokens":
        skeleton.generation_config = _generation_config(model) or skeleton.generation_config
    attention.take_over(skeleton)
    return skeleton.eval()


def load_model(model: ModelSource, dtype: torch.dtype, head: Head = "tokens") -> Any:
    """Load the model on the CPU. It stays in evaluation mode, since dropout would make a policy differ from itself."""
    if unpacked_quantisation(model):
        from hpo.models.sliced_loading import read_whole  # Imported here, because that module builds on this one.

        return read_whole(model, dtype, head)
    loader, config, implementation = _how_to_build(model, head)
    options = {"config": config, "dtype": dtype, "attn_implementation": implementation}
    if multimodal_config(model):
        options["key_mapping"] = {r"^model\.language_model\.": "model.", r"^language_model\.": "model."}
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()  # A head that is left out on purpose needs no report.
    try:
        with loading_part(model, "weights") as source:
            loaded, report = loader.from_pretrained(**source, **options, output_loading_info=True)
    finally:
        transformers.utils.logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        raise missing_weights(model, report["missing_keys"])
    attention.take_over(loaded)
    return loaded.eval()


def missing_weights(model: ModelSource, names: Collection[str]) -> ConfigError:
    return ConfigError(f"{model.path} lacks {len(names)} of the model's weights, such as {min(names)}.")


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the weights, and the buffers that are saved with them. A tied weight appears once."""
    saved = module.state_dict().keys()
    return dict(module.named_parameters()) | {name: each for name, each in module.named_buffers() if name in saved}


def is_packed(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == attention.IMPLEMENTATION


def enable_gradient_checkpointing(model: Any) -> None:
    """Recompute each layer in the backward pass. transformers' own switch needs training mode, and so dropout."""
    layers = [layer for layer in layers_of(model) if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise ConfigError(
            f"{type(model).__name__} has no gradient checkpointing. Set enable_gradient_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(checkpointed, layer.forward)


def recompute_norms(model: Any) -> None:
    """Recompute each RMSNorm in the backward pass, which is cheap and saves a second copy of its input."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(checkpointed, module.forward)


def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _generation_config(model: ModelSource) -> Any:
    with loading_part(model, "generation config") as source:
        file = model_file(source["pretrained_model_name_or_path"], transformers.utils.GENERATION_CONFIG_NAME)
        return file and transformers.GenerationConfig.from_pretrained(file.parent)  # A model need not have one.


def end_token_ids(model: ModelSource, tokenizer: Any) -> frozenset[int]:
    """Return every token that ends a response. The generation config often lists more than the tokenizer knows."""
    listed = [
        getattr(part, "eos_token_id", None) for part in (tokenizer, load_model_config(model), _generation_config(model))
    ]
    return frozenset(
        token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None
    )
