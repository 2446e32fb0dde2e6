"""Each check passes on sound code, and fails on a planted fault. Those that need a GPU are in tests/cuda."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, Gemma3Config

from hpo.attention import interface as attention
from hpo.check import gradient, machine
from hpo.check.results import Status
from hpo.check.small_model import cut_down
from hpo.checkpoint import background_save
from hpo.checkpoint.training_state import TrainingState
from hpo.engines.torch_engine import sampling
from hpo.engines.torch_engine.batcher import Batcher
from hpo.engines.torch_engine.weight_copy import WeightCopy
from hpo.families.adapter import FAMILIES, Family
from hpo.families.size import ModelSize
from hpo.models import sliced_loading, token_models
from hpo.parallel.sharding import local
from hpo.plan.role_memory import RoleMemory
from hpo.recurrent import tree
from tests.support import tiny
from tests.support.checks import assert_passes, failures, make_trial, results_of
from tests.support.runs import ACTOR, MODEL, ROLLOUT

BF16 = f"{ACTOR}.fsdp_config.dtype=bf16"
SHORT = "data.max_prompt_length=40", "data.max_response_length=16"


@pytest.fixture
def trial_of(tmp_path, model_folder):
    def trial(*overrides, model="llama", **changes):
        return make_trial(tmp_path, model_folder(model, **changes), "trainer.device=cpu", *overrides)

    return trial


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama", [f"{ROLLOUT}.top_p=0.9", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.policy_loss.loss_mode=gspo"]),
        ("gemma3_text", [f"{MODEL}.lora_rank=4", f"{ACTOR}.ppo_mini_batch_size=1"]),
        ("qwen3_moe", [BF16, f"{ACTOR}.checkpoint.async_save=false"]),
    ],
)
def test_sound_code_passes(trial_of, model, settings):
    trial = trial_of(*settings, model=model)
    results = assert_passes(trial, "layout", "attention", "gradient", "fsdp", "engine", "checkpoint", "memory")
    assert results["engine's update"].status is Status.OK and results["engine's sleep"].status is Status.SKIPPED
    assert (results["gradient"].bound > 1e-3) == (BF16 in settings) and results["gradient"].figure > 0


@pytest.mark.parametrize("model", ["gpt2", "soft_cap", "mamba"])
def test_a_model_on_the_plain_path_skips_what_does_not_apply(trial_of, model):
    trial = trial_of(model=model)
    assert_passes(trial, "gradient", "engine")
    assert [result.status for result in results_of(trial, "attention", "memory")] == [Status.SKIPPED] * 2


@pytest.mark.parametrize("settings", [[], [BF16]])
def test_a_wrong_mask_fails_the_attention_and_the_gradient(trial_of, monkeypatch, settings):
    def blind_to_one_prompt_token(segments, *more):
        return blocks([replace(segment, prompt=segment.prompt[1:]) for segment in segments], *more)

    trial, blocks = trial_of(*settings), attention.TreeAttention
    monkeypatch.setattr(attention, "TreeAttention", blind_to_one_prompt_token)
    assert failures(trial, "attention") == {"attention"}
    assert failures(trial, "gradient") == {"log-probs", "gradient"}


def test_a_fault_that_only_a_deep_branch_has_fails_the_attention_and_the_gradient(trial_of, monkeypatch):
    def blind_to_the_system_prompt(segments, *more):
        return attend([replace(segment, ancestors=()) for segment in segments], *more)

    trial, attend = trial_of(), attention.TreeAttention
    monkeypatch.setattr(attention, "TreeAttention", blind_to_the_system_prompt)
    assert failures(trial, "attention") | failures(trial, "gradient") == {"attention", "log-probs", "gradient"}


@pytest.mark.parametrize(("model", "feature"), [("gemma2", "a soft cap"), ("gpt_oss", "sinks")])
def test_an_ignored_soft_cap_or_sink_fails_the_attention(trial_of, monkeypatch, model, feature):
    def without_them(self, *given):
        return attend(self, *given[:6]) + (0 if given[7] is None else 0 * given[7].sum())

    trial, attend = trial_of(*SHORT, model=model), attention.TreeAttention.__call__
    assert feature in assert_passes(trial, "attention")["attention"].text
    monkeypatch.setattr(attention.TreeAttention, "__call__", without_them)
    assert failures(trial, "attention") == {"attention"}


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen3_next")) for name in tiny.PACKED_MODELS]
)
def test_each_family_passes(trial_of, model):
    assert_passes(trial_of(*SHORT, model=model), "attention", "gradient", "engine")


def test_a_state_that_is_lost_at_a_branch_fails_the_gradient(trial_of, monkeypatch):
    def from_zeros(*given, **options):
        return rule(*given[:6], **options | {"initial_states": None})

    trial, rule = trial_of(*SHORT, model="qwen3_5_text"), tree.gated_delta_rule
    monkeypatch.setattr(tree, "gated_delta_rule", from_zeros)
    assert failures(trial, "gradient") == {"log-probs", "gradient"}


def test_a_plug_ins_adapter_is_checked(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setitem(FAMILIES.parts, "cohere", Family)  # It leaves out that Cohere scales its logits.
    folder = tiny.save_family("cohere", tokenizer, tmp_path / "cohere")
    results = results_of(make_trial(tmp_path, folder, "trainer.device=cpu", *SHORT), "gradient")
    assert all(each.status is Status.FAILED and "adapter of the cohere family" in each.advice for each in results)


def test_an_ignored_window_fails_the_attention(trial_of, monkeypatch):
    trial, attend = trial_of(model="mistral"), attention.TreeAttention.__call__
    monkeypatch.setattr(attention.TreeAttention, "__call__", lambda *given: attend(*given[:5], None, 0))
    assert [result.status for result in results_of(trial, "attention")] == [Status.OK, Status.FAILED]


def test_a_fault_in_the_backward_pass_fails_the_gradient_alone(trial_of, monkeypatch):
    def without_the_heads_gradient(states, weight, *others):
        return head(states, weight.detach(), *others)

    trial, head = trial_of(), token_models.chunked_head
    monkeypatch.setattr(token_models, "chunked_head", without_the_heads_gradient)
    assert failures(trial, "gradient") == {"gradient"}


def test_a_lost_shard_fails_fsdp(trial_of, monkeypatch):
    def losing_a_shard(target, read):
        copy(target, read)
        if local(target) is not target and target.shape == (48, 32):
            local(target.detach()).zero_()

    trial, copy = trial_of(), sliced_loading.copy_own_rows
    monkeypatch.setattr(sliced_loading, "copy_own_rows", losing_a_shard)
    assert failures(trial, "fsdp") == {"fsdp"} and not torch.distributed.is_initialized()


@pytest.mark.slow
def test_two_ranks_pass_and_fail_when_one_loses_its_share_of_the_gradient(trial_of, cluster, monkeypatch):
    class Losing(gradient._Recording):
        def _step(self, lr):
            if self.rank == 1:
                local(self.parameters[0].grad).zero_()
            return super()._step(lr)

    trial = trial_of("trainer.n_gpus_per_node=2", f"{ACTOR}.ulysses_sequence_parallel_size=2")
    assert_passes(trial, "ranks")
    monkeypatch.setattr(gradient, "_Recording", Losing)
    assert failures(trial, "ranks") == {"ranks"}


@pytest.mark.parametrize("settings", [[], [f"{MODEL}.lora_rank=2"]])
def test_stale_weights_fail_the_engines_update(trial_of, monkeypatch, settings):
    def keeping_the_first(self, buckets):
        first.extend([] if first else [{name: each.clone() for name, each in bucket.items()} for bucket in buckets])
        load(self, first)

    trial, load, first = trial_of(f"{ROLLOUT}.dtype=bf16", *settings), WeightCopy.load, []
    monkeypatch.setattr(WeightCopy, "load", keeping_the_first)
    assert failures(trial, "engine") == {"engine's update"}


def test_log_probs_of_another_temperature_fail_the_engine(trial_of, monkeypatch):
    trial, module = trial_of(), Batcher.__module__
    monkeypatch.setattr(
        f"{module}.choose_tokens", lambda logits, samples: sampling.choose_tokens(logits * 0.8, samples)
    )
    assert failures(trial, "engine") == {"engine", "engine's update"}


def test_a_lost_optimiser_fails_the_checkpoint(trial_of, monkeypatch):
    trial, load = trial_of(), TrainingState.load
    monkeypatch.setattr(TrainingState, "load", lambda self, folder, with_optimizer: load(self, folder, False))
    assert failures(trial, "checkpoint") == {"checkpoint"}


def test_a_file_that_the_disk_loses_fails_the_checkpoint(trial_of, monkeypatch):
    def losing_the_end(self, path, *content):
        checksum = write(self, path, *content)
        path.write_bytes(path.read_bytes()[:-4])
        return checksum

    trial, write = trial_of(), background_save.BackgroundSave._write_file
    monkeypatch.setattr(background_save.BackgroundSave, "_write_file", losing_the_end)
    (result,) = results_of(trial, "checkpoint")
    assert result.status is Status.FAILED and "model.safetensors" in result.text and "file system" in result.advice


def test_an_estimate_that_leaves_out_the_optimiser_fails_the_memory(trial_of, monkeypatch):
    def without_it(self, passes):
        name, parts = peak(self, passes)
        return name, parts | {"optimiser": 0}

    trial, peak = trial_of(hidden_size=512, intermediate_size=2048), RoleMemory.peak
    result = assert_passes(trial, "memory")["memory"]
    assert result.figure > result.bound / 2  # The measurement sees the tensors.
    monkeypatch.setattr(RoleMemory, "peak", without_it)
    assert failures(trial, "memory") == {"memory"}


def test_only_an_untested_version_that_the_job_uses_fails(trial_of, monkeypatch):
    trial, installed = trial_of(), machine.installed_versions() | {"torch": "2.11.0a0+nv26.2", "vllm": "0.1"}
    monkeypatch.setattr(machine, "installed_versions", lambda: installed)
    assert "torch 2.11.0a0+nv26.2" in assert_passes(trial, "versions")["versions"].text
    installed["transformers"] = "4.57.0"
    (result,) = results_of(replace(trial, job_layout=replace(trial.job_layout, engine="vllm")), "versions")
    assert (
        result.status is Status.FAILED and "pip install 'transformers" in result.advice and "'vllm==" in result.advice
    )


def test_a_layout_that_this_machine_lacks_fails_and_leaves_the_checks_of_one_worker(trial_of):
    trial = trial_of("trainer.nnodes=2")
    layout, ranks = results_of(trial, "layout", "ranks")
    assert (layout.status, ranks.status) == (Status.FAILED, Status.SKIPPED) and "needs a Ray cluster" in ranks.text
    assert_passes(trial, "gradient")


def test_rows_are_cut_to_the_models_positions(trial_of):
    trial = trial_of("data.max_prompt_length=512", model="gpt2", max_position_embeddings=20)
    assert trial.lengths((99, 99), (99, 99)) == (12, 8)
    assert_passes(trial, "gradient")


def test_the_cut_keeps_a_layer_of_each_kind_and_the_width():
    small = cut_down(Gemma3Config(), most_in_an_embedding=1 << 24)
    text, whole = small.text_config, Gemma3Config().text_config
    assert text.layer_types == ["sliding_attention", "full_attention"] and text.num_hidden_layers == 2
    assert (text.hidden_size, text.head_dim, text.vocab_size) == (whole.hidden_size, whole.head_dim, 7168)
    assert small.vision_config.num_hidden_layers == 2
    deepseek = cut_down(AutoConfig.for_model("deepseek_v3", quantization_config={"quant_method": "fp8"}), 1 << 30)
    assert (deepseek.num_hidden_layers, deepseek.first_k_dense_replace, deepseek.vocab_size) == (2, 1, 129_280)
    assert not hasattr(deepseek, "quantization_config")
    assert cut_down(AutoConfig.for_model("gpt2"), 1 << 30).n_layer == 2


def test_the_cut_keeps_layers_that_reuse_keys_and_those_that_they_take_them_from():
    small = cut_down(AutoConfig.for_model("gemma4_text", num_kv_shared_layers=13), 1 << 24)
    heads = ModelSize.of(small.to_dict()).heads
    assert [(each.key_size, each.has_own_keys) for each in heads] == [
        (256, True),
        (512, True),
        (256, False),
        (512, False),
    ]
    assert small.vocab_size_per_layer_input == small.vocab_size == 7168
