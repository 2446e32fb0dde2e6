"""What a run's plan says about images."""

from collections.abc import Iterator
from dataclasses import dataclass

from hpo.config.schema import Config
from hpo.config.worker_schema import ModelSource
from hpo.families.model_config import image_obstacle, local_json, with_overrides
from hpo.families.vision import Vision, takes_images, vision_of
from hpo.plan.roles import roles_with_models


@dataclass(frozen=True)
class ImageUse:
    """What a dry run has found in the first rows of the data."""

    rows: int
    most_images: int  # In one row.
    most_tokens: int | None  # Of one row's images. It is None if the model's files are not on this machine.


def may_show_images(source: ModelSource) -> bool:
    """Return False if this model is known to get no images, whatever the data holds."""
    stored = local_json(source, "config.json")
    return source.get("vision") is not False and (stored is None or vision_of(stored) is not None)


def shows_images(source: ModelSource) -> bool:
    return bool(source.get("vision")) or takes_images(local_json(source, "config.json") or {}, source)


def local_vision(config: Config) -> Vision | None:
    """Return the actor's adapter, from the model's files alone, or None if they are not on this machine."""
    source = config.actor_rollout_ref.model
    stored, whole = (local_json(source, name) or {} for name in ("config.json", "processor_config.json"))
    processor = whole.get("image_processor") or local_json(source, "preprocessor_config.json")
    adapter = vision_of(stored)
    return (
        adapter(stored, with_overrides(processor, config.data.mm_processor_kwargs)) if adapter and processor else None
    )


def engine_obstacle(vision: Vision, engine: str) -> str | None:
    if engine not in vision.refused_engines:
        return None
    return (
        f"The {engine} engine cannot be given the images of {vision.config['model_type']} models. "
        "Choose another actor_rollout_ref.rollout.name."
    )


def image_obstacles(config: Config, engine: str) -> Iterator[str]:
    vision = local_vision(config) if shows_images(config.actor_rollout_ref.model) else None
    if vision and (problem := engine_obstacle(vision, engine)):
        yield problem
    models = {
        model.path: model for model in (role.model(config) for role in roles_with_models(config)) if model.get("vision")
    }
    for model in models.values():
        if (stored := local_json(model, "config.json")) and (problem := image_obstacle(stored, model)):
            yield problem


def describe_images(config: Config, use: ImageUse | None) -> Iterator[str]:
    if use:
        tokens = "a share" if use.most_tokens is None else f"up to {use.most_tokens:,} tokens"
        images = f"{use.most_images:,} images, which take" if use.most_images > 1 else "1 image, which takes"
        yield (
            f"Among the first {use.rows:,} rows, a prompt has up to {images} {tokens} of "
            f"data.max_prompt_length={config.data.max_prompt_length:,}."
        )
        if (use.most_tokens or 0) >= config.data.max_prompt_length:
            yield "That leaves no room. Raise the limit, or shrink the images by data.mm_processor_kwargs."
    if shows_images(config.actor_rollout_ref.model):
        state = "is frozen" if config.actor_rollout_ref.actor.freeze_vision_tower else "trains"
        yield f"The vision tower {state}, and encodes a picture once for all the rows of a pass that show it."
        if config.reward_model.enable:
            yield "The reward model reads only the text."
