"""The base class of the adapters that say how a family takes images, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from hpo.config.worker_schema import ModelSource
from hpo.families.multimodal import text_config
from hpo.registry import Registry

VISION_KEY = "actor_rollout_ref.model.vision"
VISIONS = Registry("vision family", "hpo.vision_families", ())
register_vision = VISIONS.register


class Tower(NamedTuple):
    """The size of all that lies beside the language model: the vision tower and its projector."""

    parameters: int
    layers: int
    hidden: int
    intermediate: int
    patches_a_token: int


class Vision(ABC):
    """How the models of one `model_type` turn a picture into tokens. Their language model has an adapter of its own."""

    language_model: ClassVar[str] = "language_model"  # Its name in the base model. All else there is the tower.
    language_defaults: ClassVar[Mapping[str, Any]] = {}  # What transformers assumes for that model's settings.
    processor_defaults: ClassVar[Mapping[str, Any]] = {}  # And for the image processor's.
    is_optional: ClassVar[bool] = (
        False  # Whether the family is also used as a text model, and then does without images.
    )

    processor_class: ClassVar[str]  # As `module:class`. It should be the one for Pillow, which needs no torchvision.
    placeholder: ClassVar[str]  # The token that the chat template writes for a picture.
    image_token: ClassVar[str]  # The token whose places the picture's features take.
    template_margin: ClassVar[int] = 0  # How many tokens of its own the template puts on each side of the placeholder.
    attends_both_ways: ClassVar[bool] = False  # Whether a picture's tokens also see its later ones.
    has_grid_positions: ClassVar[bool] = False  # M-RoPE, for which `columns` must be defined.
    refused_engines: ClassVar[tuple[str, ...]] = ()  # Those that cannot be given this family's images.

    def __init__(self, config: Mapping[str, Any], processor: Mapping[str, Any] | None = None) -> None:
        self.config = config  # The whole model's config.json.
        stated = {name: value for name, value in (processor or {}).items() if value is not None}
        self.processor: Mapping[str, Any] = {**self.processor_defaults, **stated}  # The image processor's settings.

    def language_config(self) -> dict[str, Any]:
        """Return the config that the language model would have as a checkpoint of its own."""
        of_the_head = {name: self.config[name] for name in ("tie_word_embeddings",) if name in self.config}
        return {**self.language_defaults, **text_config({"text_config": {}, **self.config}), **of_the_head}

    def why_not_packed(self) -> str | None:
        """Return why the whole model computes something else than its language model's adapter says, or None."""
        return None

    def why_not_supported(self) -> str | None:
        """Return which of the image processor's settings `layout` does not follow, or None."""
        return None

    @property
    def patch_size(self) -> int | None:
        """The side of a patch, if pictures keep their own shapes on a grid of patches."""
        return None

    @abstractmethod
    def layout(self, width: int, height: int) -> Sequence[str | int]:
        """Return what takes the place of the placeholder: texts, and numbers that stand for so many image tokens."""

    def tokens(self, width: int, height: int) -> int:
        return sum(piece for piece in self.layout(width, height) if isinstance(piece, int))

    def columns(self, width: int, height: int) -> int:
        """Return how many of the picture's tokens lie side by side."""
        raise NotImplementedError(f"{type(self).__name__} has grid positions, and does not define columns.")

    @abstractmethod
    def encode(self, model: Any, inputs: Mapping[str, Any]) -> Sequence[Any]:
        """Run the base model's tower on the processor's output for one picture.

        Return the features that replace the embeddings, and then any that `deeper_arguments` hands on.
        """

    def deeper_arguments(self, is_image: Any, features: Sequence[Any]) -> dict[str, Any]:
        """Return the language model's arguments for the further features, given the mask of image tokens."""
        return {}

    def as_published(self, name: str, weight: Any) -> tuple[str, Any]:
        """Return a weight as the family's published files hold it, where transformers would save it otherwise."""
        return name, weight

    @abstractmethod
    def tower(self) -> Tower: ...


def vision_of(config: Mapping[str, Any]) -> type[Vision] | None:
    """Return the adapter of a whole model's config, or None if hpo cannot show that model images."""
    name = config.get("model_type")
    if (
        "vision_config" not in config
        or not isinstance(name, str)
        or (config.get("auto_map") and config.get("trust_remote_code"))
    ):
        return None
    return VISIONS.get(name) if name in VISIONS.parts or name in VISIONS.names() else None


def takes_images(config: Mapping[str, Any], source: ModelSource) -> bool:
    """Return whether a run shows images to the model with this config.json."""
    adapter, wanted = vision_of({**config, "trust_remote_code": source.trust_remote_code}), source.get("vision")
    return adapter is not None and (not adapter.is_optional if wanted is None else wanted)


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config of the language model, which for a text model is the config itself."""
    adapter = vision_of(config)
    return adapter(config).language_config() if adapter else config


def siglip_parameters(vision: Mapping[str, Any]) -> int:
    """Count a SigLIP encoder's parameters, without its pooling head."""
    hidden, patch = vision["hidden_size"], vision["patch_size"]
    outside = (3 * patch**2 + 1 + (vision["image_size"] // patch) ** 2 + 2) * hidden
    return outside + vision["num_hidden_layers"] * vit_layer_parameters(hidden, vision["intermediate_size"])


def vit_layer_parameters(hidden: int, intermediate: int) -> int:
    """Count the parameters of a layer with biases, two layer norms, and an MLP without a gate."""
    return 4 * hidden * (hidden + 1) + 2 * hidden * intermediate + intermediate + 5 * hidden
