"""Each of the newer families, from the form in which it is published to a checkpoint and an export."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hpo.checkpoint.exporting import export_model
from hpo.config.worker_schema import ModelConfig
from hpo.errors import ConfigError
from hpo.models.gathering import weight_buckets
from hpo.models.loading import load_model, load_model_config, load_skeleton, stored_tensors
from hpo.models.sliced_loading import SlicedLoader, read_whole
from hpo.models.weight_reader import WeightReader
from tests.models.test_sliced_loading import assert_reads_as_transformers
from tests.support.plain import load_plain
from tests.support.published import PUBLISHED, rewrite
from tests.support.runs import ACTOR
from tests.support.steps import Step, make_groups

IDS = torch.arange(40)[None] * 7 % 256


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    assert not [name for name in want if got[name].dtype != want[name].dtype or not got[name].equal(want[name])]


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_family_loads_resumes_and_exports(published, family, tmp_path):
    folder, one_group = published(family), make_groups()[:1]
    for head in ("tokens", None):
        assert_reads_as_transformers(folder, head)
    unbroken, resumed = (Step(folder, f"{ACTOR}.optim.lr=1e-3", groups=[]) for _ in range(2))
    unbroken.actor.export(tmp_path / "start")
    assert_same_tensors(load_file(tmp_path / "start/model.safetensors"), load_file(folder / "model.safetensors"))

    unbroken.learn(one_group, 1)
    unbroken.actor.save_state(tmp_path / "saved", ["model", "optimizer"])
    for tensor in stored_tensors(resumed.actor.module).values():  # Buffers too must come from the checkpoint.
        tensor.detach().zero_()
    resumed.actor.load_state(tmp_path / "saved", True)
    for step in (unbroken, resumed):
        step.learn(one_group, 2)
    trained = stored_tensors(unbroken.actor.module.model)
    assert_same_tensors(stored_tensors(resumed.actor.module.model), trained)

    resumed.actor.export(tmp_path / "end")
    config = load_model_config(ModelConfig(str(folder)))
    reference = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    reference.load_state_dict(trained, strict=False)
    exported = load_plain(tmp_path / "end")(IDS).logits
    torch.testing.assert_close(exported, reference(IDS).logits)
    assert (exported - load_plain(folder)(IDS).logits).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "buffer", "dtype"),
    [
        ("deepseek_v3", "e_score_correction_bias", torch.float32),
        ("glm4_moe", "e_score_correction_bias", torch.float32),
        ("lfm2_moe", "expert_bias", torch.float32),
        ("gemma4_moe", "layer_scalar", torch.bfloat16),
    ],
)
def test_buffers_keep_their_type_beside_bfloat16_weights(published, tmp_path, family, buffer, dtype):
    def buffers(tensors):
        return [each.tolist() for name, each in sorted(tensors.items()) if name.endswith(buffer)]

    source = ModelConfig(str(published(family)))
    want = buffers({name: each.to(dtype) for name, each in load_file(f"{source.path}/model.safetensors").items()})
    model = read_whole(source, torch.bfloat16)
    (sent,) = weight_buckets(model, torch.device("cpu"), torch.bfloat16, 1e9)
    export_model(source, sent, tmp_path, torch.bfloat16)
    reloaded = load_model(ModelConfig(str(tmp_path)), torch.bfloat16)
    assert want and buffers(sent) == buffers(stored_tensors(reloaded)) == want


def test_stacked_experts_in_a_multimodal_checkpoint_are_read(published, tmp_path):
    folder = shutil.copytree(published("qwen3_5_moe"), tmp_path / "model")
    want = stored_tensors(load_model(ModelConfig(str(folder)), torch.float32))
    stacks = {
        name.replace("model.", "model.language_model."): each for name, each in want.items() if ".experts." in name
    }
    rewrite(folder, lambda weights: {name: each for name, each in weights.items() if ".experts." not in name} | stacks)
    assert_same_tensors(stored_tensors(read_whole(ModelConfig(str(folder)), torch.float32)), want)


@pytest.mark.parametrize(
    ("family", "draft"), [("qwen3_5_moe", "mtp.fc.weight"), ("glm4_moe", "model.layers.2.eh_proj.weight")]
)
def test_weights_for_multi_token_prediction_are_left_out_with_a_warning(published, tmp_path, capsys, family, draft):
    folder = rewrite(shutil.copytree(published(family), tmp_path / "model"), lambda each: each | {draft: torch.ones(2)})
    SlicedLoader(0, 2)(source := ModelConfig(str(folder)), torch.float32)
    assert f"multi-token prediction, such as {draft}" in capsys.readouterr().err
    export_model(source, stored_tensors(load_model(source, torch.float32)), tmp_path / "out")
    assert draft not in load_file(tmp_path / "out/model.safetensors")
    config = load_model_config(ModelConfig(str(tmp_path / "out")))
    assert getattr(config, "mtp_num_hidden_layers" if "mtp" in draft else "num_nextn_predict_layers") == 0


def test_a_models_own_code_is_not_needed_and_not_promised(published, tmp_path):
    code = {"AutoConfig": "old.Config", "AutoModelForCausalLM": "old.Model"}
    folder = rewrite(shutil.copytree(published("deepseek_v3"), tmp_path / "model"), auto_map=code)
    (folder / "old.py").write_text("from transformers.utils import what_an_older_release_had\n")
    export_model(
        source := ModelConfig(str(folder)), stored_tensors(read_whole(source, torch.float32)), tmp_path / "out"
    )
    assert "auto_map" not in json.loads((tmp_path / "out/config.json").read_text())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match="set trust_remote_code=false"):
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        patch.syspath_prepend(tmp_path / "modules")
        load_model_config(ModelConfig(str(folder), trust_remote_code=True))


def in_fp8(block):
    def quantise(weights):
        random = torch.Generator().manual_seed(0)
        for name in [name for name in weights if "_proj" in name and name.endswith(".weight")]:
            grid = [-(-size // each) for size, each in zip(weights[name].shape, block, strict=True)]
            weights[name] = (weights[name] * 100).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = (torch.rand(grid, generator=random) + 0.5) / 100
        return weights

    return quantise, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block)}


def in_mxfp4():
    def quantise(weights):
        random = torch.Generator().manual_seed(0)
        for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            weights[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=random, dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(119, 124, groups, generator=random, dtype=torch.uint8)
        return weights

    return quantise, {"quant_method": "mxfp4"}


def quantised_copy(folder, target, quantise, settings):
    return rewrite(shutil.copytree(folder, target), quantise, quantization_config=settings)


@pytest.mark.parametrize(("family", "form"), [("gpt_oss", in_mxfp4()), ("deepseek_v3", in_fp8((32, 16)))])
def test_quantised_weights_are_unpacked_as_transformers_does(published, tmp_path, family, form):
    quantise, settings = form
    folder = quantised_copy(published(family), tmp_path / "model", quantise, settings | {"dequantize": True})
    want = {name: each.float() for name, each in stored_tensors(load_plain(folder, dtype=torch.float32)).items()}
    source = ModelConfig(str(rewrite(folder, quantization_config=settings)))
    reader = WeightReader(source, load_skeleton(source, torch.float32))
    assert all(reader.read(name, slice(1, 40)).equal(each[1:40]) for name, each in want.items())
    assert_same_tensors(stored_tensors(load_model(source, torch.float32)), want)
    Step(folder, groups=[]).actor.export(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert_same_tensors(stored_tensors(load_plain(tmp_path / "out")), want)


def test_the_last_block_of_an_fp8_matrix_may_be_partial(published, tmp_path):
    folder = quantised_copy(published("deepseek_v3"), tmp_path / "model", *in_fp8((128, 128)))
    name, files = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight", load_file(folder / "model.safetensors")
    values, scales = files[name].float(), files[f"{name}_scale_inv"]
    reader = WeightReader(source := ModelConfig(str(folder)), skeleton := load_skeleton(source, torch.float32))
    assert len(values) == 576
    assert reader.read(name, slice(500, 576)).equal(torch.cat([values[500:512] * scales[3], values[512:] * scales[4]]))
    rewrite(folder, quantization_config=in_fp8((16, 16))[1])
    with pytest.raises(ConfigError, match=r"do not fit blocks of \[16, 16\]"):
        WeightReader(source, skeleton)
