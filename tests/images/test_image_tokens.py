"""A picture's ids and positions are those of transformers' processors and models."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor

from hpo.config.worker_schema import ModelConfig
from hpo.data.rendering import PromptRenderer
from hpo.errors import ConfigError
from hpo.families.model_config import local_model_config
from hpo.families.size import ModelSize
from hpo.images.token_ids import grid_positions, pictures_in, with_placeholders
from hpo.models.loading import load_model_config, load_skeleton
from tests.support import tiny
from tests.support.vision import PLACEHOLDER_ID, VISION_MODELS, Shown, load_whole, noise, own_inputs


@pytest.mark.parametrize("name", ["gemma3", "idefics3"])  # The others' whole processors need torchvision.
def test_the_ids_are_those_of_the_whole_processor(vision_folder, name):
    shown, images = Shown(vision_folder(name)), [noise(1), noise(2, 9, 40), noise(3, 1, 1)]
    ids = shown.ids("ab\n", images[0], images[1], "\nab", images[2])
    processor = AutoProcessor.from_pretrained(shown.folder)
    parts = [
        {"type": "text", "text": "ab\n"},
        *[{"type": "image"}] * 2,
        {"type": "text", "text": "\nab"},
        {"type": "image"},
    ]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    wanted = processor(text=text, images=[images], input_data_format="channels_last")["input_ids"][0]
    assert with_placeholders(ids, shown.pictures).tolist() == wanted


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", {}),
        ("qwen3_vl", {"mm_processor_kwargs": {"max_pixels": 256}, "image_patch_size": 7}),
        ("qwen2_5_vl", {"mm_processor_kwargs": {"size": {"longest_edge": 4096}}}),
        ("idefics3", {"mm_processor_kwargs": {"size": {"longest_edge": 40}}}),
        ("smolvlm", {"mm_processor_kwargs": {"do_image_splitting": False}}),
        ("smolvlm", {"mm_processor_kwargs": {"do_resize": False}}),
    ],
)
def test_the_count_of_tokens_follows_the_image_processor_at_any_size(vision_folder, name, settings):
    shown = Shown(vision_folder(name), **settings)
    for setting, value in settings.get("mm_processor_kwargs", {}).items():
        assert json.dumps(value).strip("{}") in json.dumps(shown.processor.to_dict()), setting

    @given(st.integers(1, 70), st.integers(1, 70))
    def check(width, height):
        picture = shown.picture(noise(0, width, height))
        inputs = shown.processor(images=[picture.to_pil()], return_tensors="pt")
        if "image_grid_thw" in inputs:
            _, rows, columns = (inputs["image_grid_thw"][0] // 2).tolist()
            assert (picture.tokens, shown.vision.columns(picture.width, picture.height)) == (rows * columns, columns)
        else:
            assert picture.tokens == 4 * inputs["pixel_values"].shape[1]

    check()


def test_positions_are_those_of_the_model(vision_folder):
    shown = Shown(vision_folder())
    ids, model = shown.ids("a", noise(1, 32, 16), noise(2, 16, 40), "bc", noise(1, 32, 16)), load_whole(shown.folder)
    inputs = own_inputs(model, shown.folder, ids, shown.pictures)
    wanted = model.model.get_rope_index(inputs["input_ids"], inputs["mm_token_type_ids"], inputs["image_grid_thw"])[0]
    got = grid_positions(ids, shown.pictures, lambda picture: shown.vision.columns(picture.width, picture.height))
    assert np.array_equal(got, wanted[:, 0]) and got.max() < len(ids) - 1


def test_a_placeholder_in_the_text_is_no_picture_and_half_a_picture_is_refused(vision_folder):
    shown = Shown(vision_folder())
    ids = shown.ids("<|image_pad|>", noise(1), "<|image_pad|>")
    assert (ids == PLACEHOLDER_ID).sum() == 2 and [each.tokens for each in pictures_in(ids, shown.pictures)] == [6]
    middle = np.flatnonzero(ids < 0)[3]
    for part in (ids[:middle], ids[middle:]):
        with pytest.raises(ValueError, match="middle of an image"):
            pictures_in(part, shown.pictures)


def test_a_template_that_knows_only_parts_gets_those_and_one_that_loses_images_is_refused(vision_folder):
    shown = Shown(vision_folder())
    usual = shown.renderer.render(question := [{"role": "user", "content": "Hello"}])
    shown.tokenizer.chat_template = shown.tokenizer.chat_template.replace("m.content is string", "false")
    assert PromptRenderer(shown.tokenizer, shown.data, vision=shown.vision).render(question) == usual
    shown.tokenizer.chat_template = tiny.CHATML
    with pytest.raises(
        ConfigError, match=r"does not write <\|image_pad\|> for an image in a message of the role 'user'"
    ):
        shown.ids(noise(1))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3_vl", {"max_pixel": 5}, "max_pixel: .* no such setting. Did you mean .*max_pixels"),
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("idefics3", {"max_image_size": {"longest_edge": 8}}, "max_image_size other than the tower's 16"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(vision_folder, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        Shown(vision_folder(name), mm_processor_kwargs=settings)


@pytest.mark.parametrize("name", VISION_MODELS)
def test_the_plan_counts_the_towers_weights(vision_folder, name):
    source = ModelConfig(str(vision_folder(name)), vision=True)
    assert (
        ModelSize.of(local_model_config(source)).parameters() == load_skeleton(source, torch.float32).num_parameters()
    )


@pytest.mark.parametrize("change", [{"rope_theta": 7.0}, {"text_config": {"rope_theta": 7.0}}])
def test_an_override_reaches_the_language_model(vision_folder, change):
    source = ModelConfig(str(vision_folder()), override_config=change)
    for rope in (load_model_config(source).text_config.rope_parameters, local_model_config(source)["rope_parameters"]):
        assert rope["rope_theta"] == 7 and rope["mrope_section"] == [6, 5, 5]


def test_a_config_in_the_published_flat_form_is_the_same_model(vision_folder, tmp_path):
    nested = json.loads((vision_folder("qwen2_5_vl") / "config.json").read_text())
    text = nested.pop("text_config")
    text |= {
        "rope_theta": 100.0,
        "rope_scaling": {"type": "mrope", "mrope_section": text.pop("rope_parameters")["mrope_section"]},
    }
    (tmp_path / "config.json").write_text(json.dumps(text | nested))
    source = ModelConfig(str(tmp_path), override_config={"num_hidden_layers": 1})
    skeleton = load_skeleton(source, torch.float32)
    assert len(skeleton.model.language_model.layers) == 1
    assert ModelSize.of(local_model_config(source)).parameters() == skeleton.num_parameters()
