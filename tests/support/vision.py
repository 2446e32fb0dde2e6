"""Tiny vision-language models with their processors, pictures, and transformers' own results on them."""

import copy
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from hpo.batch.groups import Group, all_samples
from hpo.config.schema import DataConfig
from hpo.config.worker_schema import ModelConfig
from hpo.data.image_cells import CellReader
from hpo.data.rendering import PromptRenderer
from hpo.images.token_ids import by_key, pictures_in, with_placeholders
from hpo.models.image_processing import load_vision
from hpo.models.loading import load_tokenizer, stored_tensors
from tests.support import scripted, tiny
from tests.support.runs import MODEL, question_rows, write_jsonl
from tests.support.tiny_hybrids import make_states_last

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}PLACEHOLDER{% else %}{{ p.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = {
    **{"vocab_size": 288, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024},
    **{"bos_token_id": tiny.BOS, "eos_token_id": tiny.END, "pad_token_id": tiny.END, "initializer_range": 0.08},
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_INTERLEAVED = {"rope_parameters": _ROPE | {"mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_HYBRID = {
    **{"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    **{
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    "rope_parameters": _INTERLEAVED["rope_parameters"] | {"mrope_section": [2, 1, 1]},
}
_QWEN_TOWER = {
    **{"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128},
    **{"patch_size": 4, "initializer_range": 0.08},
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
_THREE_DEEP = _QWEN3_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}  # As SGLang assumes with experts.
_SIGLIP = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}

_QWEN = {
    "tokens": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "ids": {"vision_start_token_id": 260, "vision_end_token_id": 261, "image_token_id": 262, "video_token_id": 263},
    "processor": {
        **{"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2},
        "size": {"shortest_edge": 64, "longest_edge": 1024},
    },
}
# SGLang knows Qwen2.5-VL's pixels by the published size of a patch.
_QWEN2_TOWER = _QWEN_TOWER | {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1]}
_QWEN2 = _QWEN | {
    "processor": _QWEN["processor"] | {"patch_size": 14, "size": {"shortest_edge": 784, "longest_edge": 12544}}
}
_GEMMA = {
    "tokens": ["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
    "placeholder": "<start_of_image>",
    "ids": {"boi_token_index": 260, "eoi_token_index": 261, "image_token_index": 262, "mm_tokens_per_image": 9},
    "processor": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
}
_SMOL = {
    "tokens": [
        *("<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    ],
    "placeholder": "<image>",
    "ids": {"image_token_id": 262, "scale_factor": 2, "pad_token_id": tiny.END},
    "processor": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
}
# The window is shorter than one of Gemma's pictures.
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
# Each has its kind, its language model's settings, its tower's, and the class of its whole processor.
VISION_MODELS = {
    "qwen2_5_vl": (_QWEN2, {"rope_parameters": _ROPE}, _QWEN2_TOWER, "Qwen2_5_VLProcessor"),
    "qwen3_vl": (_QWEN, _INTERLEAVED, _DEEPSTACK, "Qwen3VLProcessor"),
    "qwen3_vl_moe": (_QWEN, _INTERLEAVED | _EXPERTS | {"num_hidden_layers": 3}, _THREE_DEEP, "Qwen3VLProcessor"),
    "qwen3_5": (_QWEN, _HYBRID, _QWEN3_TOWER, "Qwen3VLProcessor"),
    "qwen3_5_moe": (
        _QWEN,
        _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32},
        _QWEN3_TOWER,
        "Qwen3VLProcessor",
    ),
    "gemma3": (_GEMMA, _WINDOWS, _SIGLIP | {"image_size": 24, "vision_use_head": False}, "Gemma3Processor"),
    "idefics3": (_SMOL, {"model_type": "llama"}, _SIGLIP | {"image_size": 16}, "Idefics3Processor"),
    "smolvlm": (_SMOL, {"model_type": "llama"}, _SIGLIP | {"image_size": 16}, "SmolVLMProcessor"),
}
PLACEHOLDER_ID = 262


def save_vision_model(name, folder, seed=0, **text_settings):
    """Save a random model in which no tensor has its initial value, with its tokenizer and its processor."""
    kind, text, tower, processor_class = copy.deepcopy(VISION_MODELS[name])
    settings = {"text_config": _TEXT | text | text_settings, "vision_config": tower, **kind["ids"]}
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **settings))
    for tensor in stored_tensors(model).values():
        tensor.detach().add_(torch.randn_like(tensor), alpha=0.04 if tensor.ndim > 1 else 0.1)
    if name.startswith("qwen3_5"):
        make_states_last(model)
    model.save_pretrained(folder)
    tokenizer = tiny.make_tokenizer(_TEMPLATE.replace("PLACEHOLDER", kind["placeholder"]))
    tokenizer.add_special_tokens({"additional_special_tokens": kind["tokens"]})
    if name == "gemma3":
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.save_pretrained(folder)
    if name == "gemma3":
        named = dict(zip(("boi_token", "eoi_token", "image_token"), kind["tokens"], strict=True))
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"extra_special_tokens": named}))
    common = {"processor_class": processor_class}
    processor = {"image_processor_type": processor_class.replace("Processor", "ImageProcessor"), **kind["processor"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | common))
    lengths = {"image_seq_length": 9} if name == "gemma3" else {"image_seq_len": 4} if "llama" in text.values() else {}
    (folder / "processor_config.json").write_text(json.dumps(lengths | common))
    return folder


def noise(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


class Shown:
    """Makes contexts for one model, and remembers the pictures in them."""

    def __init__(self, folder, **settings):
        self.folder, self.pictures = folder, {}
        source, self.data = ModelConfig(str(folder), vision=True), DataConfig(**settings)
        self.vision, self.processor = load_vision(source, self.data)
        self.tokenizer = load_tokenizer(source)
        self.renderer = PromptRenderer(self.tokenizer, self.data, vision=self.vision)

    def picture(self, cell):
        picture = self.renderer.images.reader.picture(CellReader(False).source(cell))
        self.pictures |= by_key([picture])
        return picture

    def ids(self, *parts):
        """The ids of one user message, whose parts are texts and PIL images."""
        content = [
            {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": self.picture(each)}
            for each in parts
        ]
        return self.renderer.encode_texts([self.renderer.render([{"role": "user", "content": content}])])[0]


def load_whole(folder, **settings):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager", **settings).eval()


def own_inputs(model, folder, ids, pictures):
    """What transformers' processor would give its model for one row, which must have no sampled placeholder."""
    inputs = {"input_ids": torch.from_numpy(with_placeholders(ids, pictures))[None]}
    if shown := [picture.to_pil() for picture in pictures_in(ids, pictures)]:
        processed = AutoImageProcessor.from_pretrained(folder, backend="pil")(images=[shown], return_tensors="pt")
        inputs |= {name: each for name, each in processed.items() if name != "num_crops"}
        kinds = (inputs["input_ids"] == PLACEHOLDER_ID).long()
        if isinstance(model.config, transformers.Gemma3Config):
            inputs["token_type_ids"] = kinds
        elif "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = kinds
    return inputs


def own_log_probs(model, folder, prompt, response, pictures):
    inputs = own_inputs(model, folder, np.concatenate([prompt, response]), pictures)
    every = model(**inputs, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return every.gather(1, inputs["input_ids"][0, len(prompt) :, None])[:, 0]


def groups_with_images(shown):
    """Rows with no picture, with one text before different pictures, and with pictures in later turns."""
    draw = np.random.default_rng(0)
    one, other, tall, observed = noise(1), noise(2), noise(3, 16, 40), noise(4, 16, 16)

    def text(length):
        return draw.integers(256, size=length)

    contexts = [shown.ids("Look", one, "and", tall), shown.ids("Look", other, "and", tall), shown.ids("Only text")]
    groups = [scripted.group(str(n), each, [text(5), text(2)], [1, n / 2]) for n, each in enumerate(contexts)]
    start, reply = shown.ids(one, one), text(3)
    longer = np.concatenate([start, reply, shown.ids(observed)])
    turns = [(start, reply), (longer, text(4))], [(start, text(2)), (shown.ids("Anew", other), text(3))]
    groups.append(Group("3", [scripted.sample("3", each, score) for score, each in enumerate(turns)]))
    for sample in all_samples(groups):
        sample.trajectory.images = shown.pictures
    return groups


def image_rows(count, folder):
    """Rows that show two pictures, one or none. The files are beside the rows' own."""
    rows = question_rows(count)
    for number, row in enumerate(rows):
        row["images"] = [f"{number}-{each}.png" for each in range((2, 1, 0)[number % 3])]
        row["prompt"][0]["content"] = "<image>" * len(row["images"]) + "Which?"
        for each, name in enumerate(row["images"]):
            noise(2 * number + each).save(folder / name)
    return rows


def image_settings(job, model):
    """What turns the `job` fixture into one on images."""
    data = write_jsonl(job.folder / "images.jsonl", image_rows(6, job.folder))
    return [
        f"{MODEL}.path={model}",
        f"data.train_files={data}",
        "data.max_prompt_length=100",
        "data.train_batch_size=3",
    ]
