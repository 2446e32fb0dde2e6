"""Long prompts are found from upper bounds, with the result of tokenising every row."""

import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hpo.config.schema import DataConfig
from hpo.data import lengths
from hpo.data.dataset import PromptDataset
from hpo.data.readers import Record
from hpo.data.rendering import PromptRenderer
from hpo.errors import DataError
from tests.support import tiny

WORDS = ["question", "answer", "between", "triangle", "numbers", "是多少", "12345", "😀", "?\n\n", "", "<|im_end|>"]


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(lengths, "SAMPLE", 8)


def word_tokenizer(splitter, template=tiny.CHATML):
    """With tokens of several bytes, as real ones have."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = splitter
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<unk>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    core.train_from_iterator([" " + " ".join(WORDS[:6])], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def records_of(prompts):
    return [Record(f"line {number}", {"prompt": prompt}) for number, prompt in enumerate(prompts, 1)]


def varied_prompts(count):
    draw = random.Random(0)

    def text():
        return "a" + " ".join(draw.choices(WORDS, k=draw.randint(1, 30)))

    forms = [
        text,
        lambda: [{"role": "system", "content": text()}, {"role": "user", "content": text()}],
        lambda: [{"role": "user", "content": [{"type": "text", "text": text()}]}],
        lambda: [{"role": "user", "content": "a", "name": text()}],
    ]
    return [draw.choice(forms)() for _ in range(count)]


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()])
@pytest.mark.parametrize("content", ["m.name ~ m.content", "m.content | trim", "m.content * 3"])
def test_the_filter_keeps_what_tokenising_every_row_would(splitter, content):
    tokenizer = word_tokenizer(splitter, tiny.CHATML.replace("m.content", content))
    records = records_of(varied_prompts(200))
    counts = [len(ids) for ids in PromptRenderer(tokenizer, DataConfig()).encode(records)]
    for limit in sorted(counts)[60::60]:
        dataset = PromptDataset(records, tokenizer, DataConfig(max_prompt_length=limit, filter_overlong_prompts=True))
        assert dataset.records == [record for record, count in zip(records, counts, strict=True) if count <= limit]
        assert dataset.dropped > 0


@pytest.mark.parametrize("words", [3, 50])  # Within the limit by their bytes, and only by their words.
def test_rows_well_within_the_limit_are_not_tokenised(monkeypatch, words):
    tokenizer, draw = word_tokenizer(pre_tokenizers.ByteLevel(add_prefix_space=False)), random.Random(0)
    records = records_of([" ".join(draw.choices(WORDS[:6], k=200 if row == 7 else words)) for row in range(1000)])
    texts, encode = [], tokenizer._encode_plus
    monkeypatch.setattr(tokenizer, "_encode_plus", lambda text, **more: texts.append(text) or encode(text, **more))
    with pytest.raises(DataError, match=r"line 8: the prompt has 2\d\d tokens"):
        PromptDataset(records, tokenizer, DataConfig(max_prompt_length=100))
    assert 8 < sum(len(text) if isinstance(text, list) else 1 for text in texts) < 20


def test_a_rare_bad_row_is_still_found_at_load():
    only_users = tiny.make_tokenizer("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}:")
    for bad, message in [([{"role": "human", "content": "Hi"}], "leaves out the role"), ("\ud83d", "surrogates")]:
        with pytest.raises(DataError, match=f"line 100: .*{message}"):
            PromptDataset(records_of(["Hi"] * 99 + [bad]), only_users, DataConfig())


def test_a_row_that_outgrows_its_bound_is_named_when_drawn():
    tokenizer = tiny.make_tokenizer("{{ messages[0].content | replace('!', '!' * 99) }}")
    dataset = PromptDataset(records_of(["Hi"] * 99 + ["Hi!"]), tokenizer, DataConfig(max_prompt_length=50))
    with pytest.raises(DataError, match="line 100: the prompt has 101 tokens"):
        dataset[99]
