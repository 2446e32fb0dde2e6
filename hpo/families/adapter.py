"""The base class of the family adapters, and their registry."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, ClassVar, Literal, TypeVar, get_args

from hpo.errors import ConfigError
from hpo.families.parts import Block, Experts, Heads
from hpo.registry import Registry

Part = TypeVar("Part")
QueryKeyNorm = Literal["per_head", "across_heads", None]


class Family:
    """An adapter says how the models of one `model_type` differ from a plain decoder with a gated MLP.

    Registering one makes hpo pack the family's rows together. That is exact only if tokens affect each other through
    causal attention and the `recurrent_modules` alone, and the head does no more than the adapter states. Test it
    against transformers' eager attention. What it says about size serves the memory estimate, the count of FLOPs and
    the budget of the engine's cache.
    """

    # The arguments, besides `scaling`, that the layers pass to attention. The packed kernels apply `sliding_window`,
    # `softcap` (on the scores) and `s_aux` (sinks).
    attention_arguments: ClassVar[tuple[str, ...]] = ()

    # The class names of the modules that mix tokens by a convolution or a recurrence, and not by attention.
    recurrent_modules: ClassVar[tuple[str, ...]] = ()

    # The class names of the modules, such as routers, that convert their inputs to float32. Autocast would undo that.
    float32_modules: ClassVar[tuple[str, ...]] = ()

    # How many norms of the hidden size a layer has.
    norms_per_layer: ClassVar[int] = 2
    # Whether queries and keys are normalised, with weights as wide as one head or as all heads together.
    query_key_norm: ClassVar[QueryKeyNorm] = None
    # What transformers assumes where a config.json has no `tie_word_embeddings`, or no `head_dim`.
    tied_by_default: ClassVar[bool] = False
    default_head_size: ClassVar[int | None] = None  # None divides the hidden size among the heads.
    # What it assumes for any other setting that the adapter reads.
    defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config: Mapping[str, Any] = {**self.defaults, **config}  # config.json, with the run's overrides.

    def why_not_packed(self) -> str | None:
        """Return why packing would change this model's results, or None. An override should call this one too."""
        config = self.config
        if "AutoModelForCausalLM" in (config.get("auto_map") or {}) and config.get("trust_remote_code"):
            return "the model brings its own code"
        for kind in _rope_types(config.get("rope_parameters") or config.get("rope_scaling") or {}):
            if "dynamic" in kind or kind == "longrope":
                return f"its RoPE ({kind}) depends on the sequence's length"
        is_exact = {
            "attn_logit_softcapping": "softcap" in self.attention_arguments,
            "final_logit_softcapping": self.logit_softcap() is not None,
            "use_bidirectional_attention": config.get("use_bidirectional_attention") == "vision",  # Text is causal.
        }
        for setting, exact in is_exact.items():
            if config.get(setting) and not exact:
                return f"it sets {setting}"
        if config.get("is_causal") is False:
            return "its attention is not causal"
        return None

    def why_not_split(self, ulysses: int, ring: int) -> str | None:
        """Return why so many ranks cannot share a sequence of this model, by Ulysses and in a ring, or None."""
        return None

    def logit_scale(self) -> float:
        """Return the factor by which the model multiplies the head's output."""
        return 1.0

    def logit_softcap(self) -> float | None:
        """Return c, if the model turns each scaled logit x into c * tanh(x / c)."""
        return None

    def heads(self, layer: int) -> Heads | None:
        """Return this layer's attention heads, or None if it mixes tokens by a recurrence or a convolution."""
        get, queries = self.config.get, self.config["num_attention_heads"]
        size = get("head_dim") or self.default_head_size or self.config["hidden_size"] // queries
        return Heads(queries, get("num_key_value_heads") or queries, size, size)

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

    def mixer(self, layer: int) -> Block:
        """Return the part of this layer that mixes tokens. A layer with no `heads` needs an override."""
        heads, hidden = self.heads(layer), self.config["hidden_size"]
        if heads is None:
            raise ConfigError(f"Layer {layer} has no attention heads, so {type(self).__name__} must state its mixer.")
        queries, keys = heads.queries * heads.key_size, heads.keys * heads.key_size
        linear = {f"self_attn.{name}": (hidden, out) for name, out in self.attention_projections(queries, keys).items()}
        norms = {None: 0, "per_head": 2 * heads.key_size, "across_heads": queries + keys}[self.query_key_norm]
        return Block(linear | {"self_attn.o_proj": (queries, hidden)}, norms, (queries + keys) * (3 if norms else 2))

    def mlp(self, layer: int) -> Block:
        """Return the part of this layer that works on each token by itself."""
        experts, hidden = self.experts(layer), self.config["hidden_size"]
        if not experts.number:
            return self.dense_mlp("mlp", self.config["intermediate_size"])
        return Block(
            parameters=experts.number * hidden * (3 * experts.width + 1),  # Each has three matrices and a router's row.
            activations=experts.per_token * (4 * experts.width + 2 * hidden),
        )

    def dense_mlp(self, name: str, width: int) -> Block:
        """Return a gated MLP that is `width` wide. An override of `mlp` can add one as a shared expert."""
        hidden = self.config["hidden_size"]
        linear = {f"{name}.{part}": (hidden, outputs) for part, outputs in self.mlp_projections(width).items()}
        return Block(linear | {f"{name}.down_proj": (width, hidden)}, activations=4 * width)

    def outside_layers(self) -> Block:
        """Return what the model has besides its layers, its embedding, its last norm and its head."""
        return Block()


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


def family_of(config: Any) -> Family:
    """Return the adapter for a transformers config, whose settings it may read by their usual names too."""
    stored = config.to_dict()
    usual_names = {usual: stored[own] for usual, own in config.attribute_map.items() if own in stored}
    return FAMILIES.get(config.model_type)(usual_names | stored)


def register_family(model_type: str) -> Callable[[Part], Part]:
    """Return a decorator that makes a subclass of `Family` the adapter of the models with this `model_type`."""
    return FAMILIES.register(model_type)
