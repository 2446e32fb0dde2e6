"""A model of the job's shape with a few layers and random weights, so that no weights are downloaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from hpo.check.results import Result, Status
from hpo.check.trial import Trial
from hpo.errors import ConfigError
from hpo.models.loading import class_with_lm_head, load_model_config, own_device
from hpo.plan.preflight import model_obstacle

_LAYERS = 2
# The most values in the embedding. With so few layers, a large one would take most of the time and the memory.
_MOST_IN_AN_EMBEDDING = {"cuda": 1 << 28, "cpu": 1 << 24}
_QWEN3_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_BUILT_IN = {"cuda": (151_936, 1024, 3072, 16, 8), "cpu": (4096, 256, 768, 4, 2)}  # For cuda, Qwen3-0.6B's.


def run(trial: Trial) -> Iterator[Result]:
    source, device = trial.job.actor_rollout_ref.model, trial.job_layout.device
    if source.path is None and source.override_config:
        raise ConfigError("actor_rollout_ref.model.override_config needs actor_rollout_ref.model.path.")
    if source.path is None and trial.job.actor_rollout_ref.actor.router_replay.mode != "disabled":
        raise ConfigError("Router replay needs a mixture of experts in actor_rollout_ref.model.path.")
    if source.path is None:
        config = qwen3_config(_BUILT_IN[device], _LAYERS, head_dim=128 if device == "cuda" else 64)
    elif problem := model_obstacle("actor_rollout_ref.model.path", source.path):
        raise ConfigError(problem)
    else:
        config = cut_down(load_model_config(source), _MOST_IN_AN_EMBEDDING[device])
    text = config.get_text_config()
    text.initializer_range = text.hidden_size**-0.5  # Attention is then far from uniform, and a wrong mask shows.
    count = save_random_model(config, Path(str(trial.model.path)), own_device(device), source.trust_remote_code)
    shape = f"{text.num_hidden_layers} layers of width {text.hidden_size:,} and {text.vocab_size:,} tokens"
    origin = f"the shape of {source.path}" if source.path else "a built-in shape"
    yield Result("model", Status.OK, f"{origin} ({config.model_type}), with {shape}: {count:,} random weights")


def qwen3_config(sizes: tuple[int, ...], layers: int, head_dim: int = 128) -> Any:
    """Return a Qwen3 config. `sizes` are the values for the keys in `_QWEN3_SIZES`, in that order."""
    named = dict(zip(_QWEN3_SIZES, sizes, strict=True)) | {"num_hidden_layers": layers, "head_dim": head_dim}
    return transformers.Qwen3Config(**named, tie_word_embeddings=True, max_position_embeddings=1 << 17)


def cut_down(config: Any, most_in_an_embedding: int) -> Any:
    """Return the config with only a few layers, including one of each kind."""
    settings = config.to_dict()
    settings.pop("quantization_config", None)
    for part in (settings, *(settings.get(name) or {} for name in config.sub_configs)):
        _cut_layers(part, config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
        _cut_layers(part, "depth")  # Some vision towers call their layers that.
        part.update({name: None for name in part if name in ("pad_token_id", "bos_token_id", "eos_token_id")})
    small = type(config).from_dict(settings)
    text = small.get_text_config()
    if text.vocab_size * text.hidden_size > most_in_an_embedding:
        text.vocab_size = max(most_in_an_embedding // text.hidden_size // 1024, 1) * 1024
        if hasattr(text, "vocab_size_per_layer_input"):
            text.vocab_size_per_layer_input = text.vocab_size
    return small


def _cut_layers(settings: dict[str, Any], key: str) -> None:
    if not isinstance(layers := settings.get(key), int) or layers <= _LAYERS:
        return
    by_layer = {name: each for name, each in settings.items() if isinstance(each, list) and len(each) == layers}
    # These settings count the first layers, which have no experts, or the last, which reuse earlier keys.
    dense = {
        name: range(count) for name in ("first_k_dense_replace", "num_dense_layers") if (count := settings.get(name))
    }
    sharing = range(layers - (settings.get("num_kv_shared_layers") or 0), layers)
    counted = dense | ({"num_kv_shared_layers": sharing} if sharing else {})
    first_of_kind: dict[str, int] = {}
    for layer in [*range(sharing.start), *reversed(sharing)]:  # A model that reuses keys must keep its last layer.
        kind = [each[layer] for each in by_layer.values()] + [layer in span for span in counted.values()]
        first_of_kind.setdefault(repr(kind), layer)
    kept = list(first_of_kind.values())
    kept = sorted(kept + [layer for layer in range(layers) if layer not in kept][: max(_LAYERS - len(kept), 0)])
    settings |= {key: len(kept)} | {name: [each[layer] for layer in kept] for name, each in by_layer.items()}
    settings |= {name: sum(layer in span for layer in kept) for name, span in counted.items()}
    if own := {int(layer): each for layer, each in (settings.get("per_layer_config") or {}).items()}:
        settings["per_layer_config"] = {place: own[layer] for place, layer in enumerate(kept) if layer in own}


def save_random_model(config: Any, folder: Path, device: torch.device, trust_remote_code: bool = False) -> int:
    """Write a model in bfloat16, with a tokenizer whose words are t0, t1 and so on. Returns its number of weights."""
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    with device:
        settings = {"dtype": torch.bfloat16, "trust_remote_code": trust_remote_code}
        model = class_with_lm_head(config).from_config(config, **settings)
    # With tied embeddings, each token would predict itself. Prevent that by flipping half of the signs before the head.
    # Subtracting 2 does so whether the norm multiplies by `weight` or by `1 + weight`.
    if (weight := getattr(getattr(model.get_decoder(), "norm", None), "weight", None)) is not None:
        weight.detach()[::2] -= 2
    for name, tensor in model.state_dict().items():
        if name.endswith(".A_log"):  # A new delta net forgets within a token or two, which would hide a lost state.
            tensor.copy_(torch.linspace(-5, -1, tensor.shape[-1]))
    model.save_pretrained(folder)
    words = {f"t{number}": number for number in range(config.get_text_config().vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="t0").save_pretrained(folder)
    return model.num_parameters()
