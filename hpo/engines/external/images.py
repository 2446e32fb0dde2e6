"""What vLLM and SGLang need in a run with images."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo.checkpoint.exporting import copy_processor
from hpo.engines.engine import EngineSetup
from hpo.errors import ConfigError
from hpo.families.vision import Vision
from hpo.models.image_processing import load_vision
from hpo.plan.images import engine_obstacle

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageSetup:
    vision: Vision
    processor: Any  # The trainer's own image processor.
    placeholder_id: int  # Of the token that the chat template writes for a picture.
    neutral_id: int  # Of a special token that stands for no picture.


def prepare_images(setup: EngineSetup, folder: Path) -> ImageSetup | None:
    """Add the processor to the engine's model folder, with `data.mm_processor_kwargs` applied."""
    source, tokenizer = setup.config.actor_rollout_ref.model, setup.tokenizer
    if not setup.shows_images or (loaded := load_vision(source, setup.config.data)) is None:
        return None
    vision, processor = loaded
    if problem := engine_obstacle(vision, setup.layout.engine):
        raise ConfigError(problem)
    if vision.attends_both_ways and setup.layout.device == "cpu":
        logger.warning(
            f"Warning: on a CPU, {setup.layout.engine} does not let a picture's tokens see each other as this model "
            "needs, so its samples differ from the actor's. The torch engine is exact."
        )
    copy_processor(source, folder)
    processor.save_pretrained(folder)
    if (whole := folder / "processor_config.json").exists():  # A copy of the settings in there would come first.
        settings = json.loads(whole.read_bytes())
        whole.write_text(json.dumps({name: value for name, value in settings.items() if name != "image_processor"}))
    neutral = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return ImageSetup(vision, processor, tokenizer.convert_tokens_to_ids(vision.placeholder), neutral)
