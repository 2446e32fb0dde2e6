"""Loading a model's image processor, and the adapter that knows what it will do."""

import json
from pkgutil import resolve_name
from typing import Any

from hpo.config.schema import DataConfig
from hpo.config.worker_schema import ModelSource
from hpo.errors import ConfigError, did_you_mean
from hpo.families.model_config import image_obstacle, with_overrides
from hpo.families.vision import VISIONS, Vision, takes_images
from hpo.models.loading import load_model_config, loading_part, stored_config
from hpo.models.model_files import model_file


def load_vision(source: ModelSource, data: DataConfig) -> tuple[Vision, Any] | None:
    """Return the model's adapter and its image processor, or None if the run shows it no images."""
    stored = stored_config(source)
    if problem := image_obstacle(stored, source):
        raise ConfigError(problem)
    if not takes_images(stored, source):
        return None
    adapter = VISIONS.get(stored["model_type"])
    # The class is named outright, because `AutoProcessor` needs torchvision, as `AutoImageProcessor` does in 5.17.
    with loading_part(source, "image processor") as arguments:
        processor = resolve_name(adapter.processor_class).from_pretrained(arguments["pretrained_model_name_or_path"])
    if changes := data.mm_processor_kwargs:
        known = processor.valid_kwargs.__annotations__
        for name in changes.keys() - known.keys():
            raise ConfigError(
                f"data.mm_processor_kwargs.{name}: {type(processor).__name__} has no such setting."
                f"{did_you_mean(name, known)}"
            )
        with loading_part(source, "image processor, with data.mm_processor_kwargs,"):
            processor = type(processor).from_dict(with_overrides(processor.to_dict(), changes))
    vision = adapter(load_model_config(source).to_dict(), processor.to_dict())
    if setting := vision.why_not_supported():
        raise ConfigError(f"hpo cannot process {source.path}'s images with {setting} (data.mm_processor_kwargs).")
    return vision, processor


def processor_template(source: ModelSource) -> str | None:
    """Return the chat template that the processor keeps apart from the tokenizer's, which may know only text."""
    with loading_part(source, "chat template") as arguments:
        file = model_file(arguments["pretrained_model_name_or_path"], "chat_template.json")
        return json.loads(file.read_bytes())["chat_template"] if file else None
