"""A trained role's part of a checkpoint: the weights that change, and the optimiser's state."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from hpo.checkpoint.background_save import BackgroundSave, writing
from hpo.checkpoint.shard_files import open_shards, own_file
from hpo.checkpoint.towers import without_towers
from hpo.errors import CheckpointError
from hpo.models.loading import stored_tensors
from hpo.models.lora import adapter_scales, has_adapter
from hpo.models.token_models import TokenModel

_SCALES_FILE = "lora_scales.json"


@dataclass(frozen=True)
class TrainingState:
    module: TokenModel
    optimizer: torch.optim.Optimizer

    def _weights(self) -> dict[str, Tensor]:
        """Return the weights to save. With LoRA, the frozen ones are left out, since the base model holds them."""
        frozen = has_adapter(self.module.model)
        return {name: each for name, each in stored_tensors(self.module).items() if each.requires_grad or not frozen}

    def save(self, folder: Path, contents: list[str], write_rest: Callable[[], None]) -> BackgroundSave:
        """Start writing this rank's files in the background. `write_rest` runs afterwards, on the same thread."""
        weights, like = self._weights(), next(self.module.parameters())
        state = {
            f"{name}/{part}": tensor
            for name, weight in weights.items()
            for part, tensor in self.optimizer.state.get(weight, {}).items()
        }
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            is_first_rank = not (dist.is_initialized() and dist.get_rank())
            if "model" in contents and has_adapter(self.module.model) and is_first_rank:
                (folder / _SCALES_FILE).write_text(json.dumps(adapter_scales(self.module.model)))
        parts = {"model": weights, "optimizer": state}
        files = [own_file(folder / part, tensors, like) for part, tensors in parts.items() if part in contents]
        return BackgroundSave(filter(None, files), write_rest)

    def _stored_names(self, stored: Mapping[str, object]) -> dict[str, str]:
        """Return the module's name for each stored tensor that it needs, with the name in the checkpoint."""
        config = self.module.model.config
        return without_towers(stored) if config.get_text_config() is config else {name: name for name in stored}

    def _stored_scales(self, folder: Path) -> dict[str, float]:
        scales = {f"model.{name}": scale for name, scale in json.loads((folder / _SCALES_FILE).read_text()).items()}
        return {name.removeprefix("model."): scales[key] for name, key in self._stored_names(scales).items()}

    def load(self, folder: Path, with_optimizer: bool) -> None:
        """Load the weights and, if asked, the optimiser's moments and step counts. Its rates stay as configured."""
        weights = self._weights()
        with open_shards(folder / "model") as files:
            stored = self._stored_names(files.shapes)
            shapes = {(name, files.shapes[key]) for name, key in stored.items()}
            if differing := shapes ^ {(name, tuple(each.shape)) for name, each in weights.items()}:
                raise CheckpointError(
                    f"{folder} is of another model than the configured one: {min(differing)[0]} differs."
                )
            scales = adapter_scales(self.module.model)
            if scales and self._stored_scales(folder) != scales:
                raise CheckpointError(f"{folder} was trained with another lora_alpha than the configured one.")
            for name, weight in weights.items():
                files.read_into(stored[name], weight)
        if with_optimizer:
            self.optimizer.state.clear()
            with open_shards(folder / "optimizer") as files:
                for own_key, key in self._stored_names(files.shapes).items():
                    name, _, part = own_key.rpartition("/")
                    weight = weights[name]
                    self.optimizer.state[weight][part] = (
                        files.read(key).to(weight.device)
                        if part == "step"
                        else files.read_into(key, torch.empty_like(weight))
                    )
