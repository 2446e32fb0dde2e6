import pytest
import torch

from hpo.engines import EngineSetup, TorchEngine
from hpo.engines.torch_engine.decoders import shared_prefix
from hpo.models.loading import load_model
from hpo.plan.layout import resolve_layout
from tests.support.runs import MODEL, ROLLOUT, quick_config


@pytest.fixture
def make_engine(model_folder, tokenizer, monkeypatch):
    monkeypatch.setattr(shared_prefix, "PAGE_TOKENS", 8)  # So that short sequences have several pages.

    def make(*settings, name="llama", shares_weights=False, device="cpu"):
        overrides = [f"{MODEL}.path={model_folder(name)}", f"trainer.device={device}", "trainer.n_gpus_per_node=1"]
        config = quick_config([*overrides, *(f"{ROLLOUT}.{setting}" for setting in settings)])
        actor = load_model(config.actor_rollout_ref.model, torch.float32).to(device) if shares_weights else None
        return TorchEngine(
            EngineSetup(config=config, layout=resolve_layout(config), tokenizer=tokenizer, actor_model=actor)
        )

    return make
