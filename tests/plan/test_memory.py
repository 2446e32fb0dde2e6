"""The estimate of memory, against transformers' own models and the tensors of real updates."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from hpo.batch.groups import all_samples
from hpo.config.worker_schema import ModelConfig
from hpo.families.size import ModelSize
from hpo.models import lora
from hpo.models.loading import load_skeleton
from hpo.plan import role_memory
from hpo.plan.layout import resolve_layout
from hpo.plan.memory import describe_memory, phases
from hpo.plan.passes import resolve_passes
from tests.support import scripted
from tests.support.runs import ACTOR, MODEL, ROLLOUT, quick_config
from tests.support.steps import GAE, Step
from tests.support.tiny import TEXT_FAMILIES
from tests.support.vision import Shown, noise

SHAPE = {"vocab_size": 90, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 7}
OWN = {"mixtral": {"num_local_experts": 3}, "qwen3_moe": EXPERTS}
OWN["lfm2_moe"] = {"layer_types": ["conv", "full_attention", "conv"]}
VARIANTS = [
    *((family, OWN.get(family, {})) for family in TEXT_FAMILIES),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 10}),
    ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
]


def write_config(folder, family, **settings):
    (folder / "config.json").write_text(json.dumps(config := {"model_type": family, **SHAPE, **settings}))
    return config


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_parameters_are_counted_as_transformers_builds_them(tmp_path, family, settings):
    as_written = write_config(tmp_path, family, **settings)
    model = load_skeleton(ModelConfig(str(tmp_path)), torch.float32)
    for config in (as_written, AutoConfig.from_pretrained(tmp_path).to_dict()):
        size = ModelSize.of(config)
        assert size.parameters() == model.num_parameters()
        assert size.parameters(with_head=False) == model.base_model.num_parameters()


@pytest.mark.parametrize(
    ("family", "targets", "excluded"),
    [
        ("phi3", "all-linear", None),
        ("qwen3_moe", "all-linear", None),
        ("llama", ["q_proj", "mlp.down_proj"], None),
        ("qwen2", r".*\.[01]\.self_attn\..*", ["k_proj"]),
    ],
)
def test_an_adapters_parameters_are_counted_as_peft_builds_them(tmp_path, family, targets, excluded):
    size = ModelSize.of(write_config(tmp_path, family, **OWN.get(family, {})))
    settings = ModelConfig(str(tmp_path), lora_rank=3, target_modules=targets, exclude_modules=excluded)
    lora.add_adapter(model := load_skeleton(settings, torch.float32), settings, seed=0)
    assert size.adapter_parameters(3, targets, excluded) == model.num_parameters(only_trainable=True)


class LiveTensors(TorchDispatchMode):
    """The most bytes that were alive at once, of those that operators have touched."""

    def __init__(self):
        super().__init__()
        self.seen, self.alive, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count((args, result := function(*args, **kwargs or {})))
        return result

    def count(self, tensors):
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.alive)

    def _free(self, size):
        self.alive -= size


KEEP_ALL = f"{MODEL}.enable_gradient_checkpointing=false"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", [KEEP_ALL, f"{ACTOR}.fsdp_config.dtype=bf16"]),
        ("qwen3_moe", [KEEP_ALL]),
        ("qwen3_5_text", []),
        ("deepseek_v3", []),
        ("llama", [f"{MODEL}.lora_rank=4"]),
        ("llama", [GAE, f"{ACTOR}.use_kl_loss=true"]),
    ],
)
def test_the_estimate_is_near_the_tensors_of_a_real_update(model_folder, name, settings):
    heads = {} if name == "deepseek_v3" else {"head_dim": 16}  # There it is the size of the rotary part.
    folder = model_folder(name, hidden_size=64, intermediate_size=160, num_hidden_layers=4, **heads)
    shape = ["data.train_batch_size=2", "data.max_prompt_length=200", "data.max_response_length=50", f"{ROLLOUT}.n=2"]
    step = Step(folder, *shape, f"{ACTOR}.ppo_max_token_len_per_gpu=300", *settings, groups=[])
    for worker in (trained := [*filter(None, (step.actor, step.critic))]):
        worker.whole = lambda _: None  # It would record each gradient.
    groups = [scripted.group(str(n), range(n, n + 200), [range(50), range(9, 59)], [0, 1]) for n in range(2)]
    step.learn(groups, 1)
    with LiveTensors() as live:
        for worker in trained:
            live.count([*worker.optimizer.state.values()])
        step.learn(groups, 2)
    found = phases(step.config, step.layout, step.learner.passes, step.layout.engine_pool)
    assert max(phase.total for phase in found[1:]) == pytest.approx(live.peak, rel=0.1)


@pytest.mark.parametrize("settings", [[], [KEEP_ALL], [f"{ACTOR}.freeze_vision_tower=true"]])
def test_the_estimate_counts_a_tower_and_its_images(vision_folder, settings):
    shown = Shown(vision_folder())
    contexts = [shown.ids(*(noise(24 * group + number, 32, 32) for number in range(24))) for group in range(2)]
    groups = [scripted.group(str(n), ids, [range(20), range(9, 29)], [0, 1]) for n, ids in enumerate(contexts)]
    for sample in all_samples(groups):
        sample.trajectory.images = shown.pictures
    shape = [f"data.max_prompt_length={len(contexts[0])}", "data.max_response_length=20", f"{ROLLOUT}.n=2"]
    step = Step(shown.folder, "data.train_batch_size=2", *shape, *settings, groups=[])
    step.actor.whole = lambda _: None
    step.learn(groups, 1)
    with LiveTensors() as live:
        live.count([*step.actor.optimizer.state.values()])
        step.learn(groups, 2)
    _, update = phases(step.config, step.layout, step.learner.passes, step.layout.engine_pool)
    assert update.total == pytest.approx(live.peak, rel=0.15)


LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
PARAMETERS = 8_030_261_248


@pytest.fixture
def on_gpus(tmp_path):
    write_config(tmp_path, "llama", **LLAMA_8B)

    def planned(*overrides):
        base = [f"{MODEL}.path={tmp_path}", "trainer.device=cuda", "trainer.n_gpus_per_node=8", f"{ROLLOUT}.name=vllm"]
        config = quick_config([*base, "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=8", *overrides])
        return config, (layout := resolve_layout(config)), resolve_passes(config, layout)

    return planned


def parts(planned, phase=1):
    return phases(*planned, planned[1].pools[0])[phase].parts


@pytest.mark.parametrize(
    ("settings", "bytes_in_update", "bytes_waiting"),
    [
        ([], 16 / 8, 12 / 8),
        (["fsdp_size=2"], 16 / 2, 12 / 2),
        (["model_dtype=bf16"], 8 / 8, 6 / 8),
        (["optimizer_offload=true"], 8 / 8, 4 / 8),
        (["optimizer_offload=true", "param_offload=true"], 8 / 8, 0),
        (["offload_policy=true"], 0, 0),
    ],
)
def test_sharding_precision_and_offload_decide_the_bytes_a_parameter(on_gpus, settings, bytes_in_update, bytes_waiting):
    planned = on_gpus(*(f"{ACTOR}.fsdp_config.{each}" for each in settings))
    assert sum(parts(planned)[name] for name in ("weights", "gradients", "optimiser")) == bytes_in_update * PARAMETERS
    assert parts(planned, 0)["waiting roles"] == bytes_waiting * PARAMETERS


def test_activations_follow_the_tokens_that_a_gpu_has(on_gpus):
    def activations(*settings):
        return parts(on_gpus(KEEP_ALL, f"{MODEL}.share_prefix=false", *settings))["activations"]

    # Not exactly, since a chunk of logits keeps its size.
    assert activations(f"{ACTOR}.ppo_max_token_len_per_gpu=8192") == pytest.approx(activations() / 2, rel=0.02)
    long_row = ["data.max_prompt_length=65024", f"{ACTOR}.ppo_max_token_len_per_gpu=1024"]
    assert activations(*long_row) == pytest.approx(4 * activations(), rel=0.02)
    assert activations(*long_row, f"{ACTOR}.ring_attention_size=4") == pytest.approx(activations(), rel=0.02)


def test_a_delta_rule_without_its_kernel_keeps_more(on_gpus, tmp_path, monkeypatch):
    delta_net = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    write_config(tmp_path, "qwen3_5_text", **LLAMA_8B, **delta_net, linear_key_head_dim=128, linear_value_head_dim=128)

    def activations(has_package, *settings):
        monkeypatch.setattr(role_memory, "find_spec", lambda _: has_package)
        return parts(on_gpus(KEEP_ALL, *settings))["activations"]

    assert activations(False) > 1.5 * activations(True)
    in_float32 = f"{ACTOR}.fsdp_config.dtype=fp32"
    assert activations(False, in_float32) == activations(True, in_float32)


def test_the_roles_of_a_pool_add_up(on_gpus):
    def others(*settings):
        return parts(on_gpus(f"{ACTOR}.use_kl_loss=true", *settings))["other roles"] * 8

    body = PARAMETERS - 128256 * 4096
    assert others() == 2 * PARAMETERS and others(GAE) == 2 * PARAMETERS + 12 * body
    assert others("actor_rollout_ref.ref.fsdp_config.model_dtype=fp32") == 4 * PARAMETERS
    assert others("actor_rollout_ref.ref.enable_resource_pool=true") == others(f"{MODEL}.lora_rank=8") == 0
    scorer = ["reward_model.enable=true", f"reward_model.model.path={on_gpus()[0].actor_rollout_ref.model.path}"]
    assert others(*scorer, "actor_rollout_ref.ref.fsdp_config.param_offload=true") == 2 * body


def test_the_engines_share(on_gpus):
    def described(*settings):
        return "\n".join(describe_memory(*on_gpus(f"{ROLLOUT}.gpu_memory_utilization=0.9", *settings)))

    # 11.2 GiB of shards must fit in a tenth of the GPU.
    assert "Each GPU needs about 112.2 GiB" in described()
    assert "engine's 90% of the GPU, which must hold 7.5 GiB" in described(f"{ROLLOUT}.tensor_model_parallel_size=2")
    assert described(f"{ROLLOUT}.free_cache_engine=false").count("beside the engine's 90%") == 2
    assert "the engine's weights 15.0, KV cache 2.0" in described(f"{ROLLOUT}.kv_cache_gib=2")
    assert "Each GPU of actor_rollout_ref.rollout needs about 16.8" in described(f"{ROLLOUT}.enable_resource_pool=true")
    assert "more than the engine leaves" in described(f"{ROLLOUT}.gpu_memory_utilization=1")
    # 32 prompts and 256 responses of 512 tokens, at 128 KiB a token, and a quarter more for the cache's last growth.
    assert "KV cache 22.5" in described(f"{ROLLOUT}.name=torch")


def test_a_sleeping_engine_is_counted_and_one_that_cannot_sleep_in_full(on_gpus):
    def engine(*settings):
        return parts(on_gpus(*settings))["the engine"] / 2**30

    assert (engine(), engine(f"{ROLLOUT}.enforce_eager=true"), engine(f"{ROLLOUT}.name=torch")) == (3, 1, 0)
    scorer = ["reward_model.enable=true", f"reward_model.model.path={on_gpus()[0].actor_rollout_ref.model.path}"]
    validating = ["trainer.val_only=true", "data.val_files=a", f"{ROLLOUT}.kv_cache_gib=2"]
    assert engine(*scorer, *validating) == 2 * PARAMETERS / 2**30 + 2 + 3


def test_the_plan_says_what_it_cannot_estimate(on_gpus, model_folder):
    def described(*settings):
        return list(describe_memory(*on_gpus(*settings)))

    assert described(f"{MODEL}.path=/absent") == ["No estimate for the actor: its config is not on this machine."]
    assert described(f"{MODEL}.path={model_folder('gpt2')}")[0].endswith("its model takes the plain path.")
    first, *rest = described(GAE, "critic.model.path=/absent")
    assert first.startswith("No estimate for the critic") and rest == described()
