"""The base class of the family adapters, and their registry."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

from hpo.errors import ConfigError
from hpo.registry import Registry

Part = TypeVar("Part")
QueryKeyNorm = Literal["per_head", "across_heads", None]


class Experts(NamedTuple):
    """The mixture of experts in one layer. A dense layer has none."""

    number: int = 0
    per_token: int = 0
    width: int = 0  # The intermediate size of one expert.


class Family:
    """An adapter says how the models of one `model_type` differ from a plain decoder with a gated MLP.

    Registering one makes hpo pack the family's rows together. That is exact only if tokens affect each other through
    causal attention alone, and the logits are the head's matrix times the last hidden state. Test it against
    transformers' eager attention. Everything about size serves only the memory estimate.
    """

    # The arguments, besides `scaling`, that the layers pass to attention. The packed kernels apply `sliding_window`.
    attention_arguments: ClassVar[tuple[str, ...]] = ()

    # The class names of the modules that mix tokens by a convolution or a recurrence, and not by attention.
    recurrent_modules: ClassVar[tuple[str, ...]] = ()

    # How many norms of the hidden size a layer has.
    norms_per_layer: ClassVar[int] = 2
    # Whether queries and keys are normalised, with weights as wide as one head or as all heads together.
    query_key_norm: ClassVar[QueryKeyNorm] = None
    # What transformers assumes where a config.json has no `tie_word_embeddings`, or no `head_dim`.
    tied_by_default: ClassVar[bool] = False
    default_head_size: ClassVar[int | None] = None  # None divides the hidden size among the heads.

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config  # The model's config.json, with the run's overrides.

    def why_not_packed(self) -> str | None:
        """Return why packing would change this model's results, or None. An override should call this one too."""
        config = self.config
        if "AutoModelForCausalLM" in (config.get("auto_map") or {}) and config.get("trust_remote_code"):
            return "the model brings its own code"
        for kind in _rope_types(config.get("rope_parameters") or config.get("rope_scaling") or {}):
            if "dynamic" in kind or kind == "longrope":
                return f"its RoPE ({kind}) depends on the sequence's length"
        for setting in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
            if config.get(setting):
                return f"it sets {setting}"
        if config.get("is_causal") is False:
            return "its attention is not causal"
        return None

    def logit_scale(self) -> float:
        """Return the factor by which the model multiplies the head's output."""
        return 1.0

    def logit_softcap(self) -> float | None:
        """Return c, if the model turns each scaled logit x into c * tanh(x / c)."""
        return None

    def attention_projections(self, queries: int, keys: int) -> dict[str, int]:
        """Return the output width of each linear layer before attention, given the widths of all heads together."""
        return {"q_proj": queries, "k_proj": keys, "v_proj": keys}

    def mlp_projections(self, width: int) -> dict[str, int]:
        """Return the output width of each linear layer before the activation of a dense MLP that is `width` wide."""
        return {"gate_proj": width, "up_proj": width}

    def has_bias(self, name: str) -> bool:
        """Return whether a linear layer, such as `self_attn.q_proj` or `mlp.down_proj`, has a bias."""
        return bool(self.config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"))

    def experts(self, layer: int) -> Experts:
        """Return the experts that take the place of this layer's dense MLP."""
        return Experts()


def _rope_types(rope: Mapping[str, Any]) -> list[str]:
    """Return the types of RoPE in use. A config gives one for all layers, or one for each kind of layer."""
    by_layer = [settings for settings in rope.values() if isinstance(settings, Mapping)]
    return [settings.get("rope_type") or settings.get("type") or "default" for settings in by_layer or [rope]]


class _FamilyRegistry(Registry):
    """This registry checks each adapter, whether it comes from a plug-in or from an entry point."""

    def register(self, name: str | Enum) -> Callable[[Part], Part]:
        if not isinstance(name, str):
            raise ConfigError('register_family takes the model_type of a config.json: @register_family("NAME").')
        add = super().register(name)

        def decorate(adapter: Part) -> Part:
            if problem := _adapter_problem(adapter):
                raise ConfigError(f"The adapter of the {self.kind} {name!r} {problem}.")
            return add(adapter)

        return decorate

    def find(self, model_type: Any) -> type[Family] | None:
        """Return the family's adapter, or None if it has none."""
        is_known = isinstance(model_type, str) and (model_type in self.parts or model_type in self.names())
        return self.get(model_type) if is_known else None


def _adapter_problem(adapter: Any) -> str | None:
    if not (isinstance(adapter, type) and issubclass(adapter, Family)):
        return f"must be a subclass of hpo.families.Family, not {adapter!r:.80}"
    if not isinstance(adapter.attention_arguments, tuple | list | set | frozenset):
        return f"needs a tuple of names as its attention_arguments, not {adapter.attention_arguments!r}"
    if adapter.query_key_norm not in get_args(QueryKeyNorm):
        return f"needs one of {get_args(QueryKeyNorm)} as its query_key_norm, not {adapter.query_key_norm!r}"
    return None


FAMILIES = _FamilyRegistry("model family", "hpo.families", ())


def register_family(model_type: str) -> Callable[[Part], Part]:
    """Return a decorator that makes a subclass of `Family` the adapter of the models with this `model_type`."""
    return FAMILIES.register(model_type)
