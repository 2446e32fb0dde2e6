import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo.config.schema import DataConfig
from hpo.data.dataset import PromptDataset
from hpo.data.readers import Record
from hpo.data.sampler import PromptSampler
from hpo.errors import CheckpointError, ConfigError, DataError
from tests.support import tiny

RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def dataset(tokenizer, *prompts, **settings):
    records = [
        Record(f"rows.jsonl, line {n}", {"prompt": prompt, "extra_info": {}}) for n, prompt in enumerate(prompts, 1)
    ]
    return PromptDataset(records, tokenizer, DataConfig(**settings))


@pytest.mark.parametrize(("adds_bos", "template_has_bos"), [(True, True), (True, False), (False, False)])
def test_every_form_of_a_prompt_gets_one_bos_or_none(adds_bos, template_has_bos):
    tokenizer = tiny.make_tokenizer("{{ bos_token }}" * template_has_bos + tiny.CHATML, adds_bos)
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    prompts = [
        *dataset(tokenizer, "Hi", [{"role": "user", "content": "Hi"}], [{"role": "user", "content": parts}]),
        *dataset(tokenizer, RENDERED, "<s>" * adds_bos + RENDERED, apply_chat_template=False),
    ]
    assert [tokenizer.decode(prompt.token_ids) for prompt in prompts] == ["<s>" * adds_bos + RENDERED] * 5


def test_template_arguments_reach_the_template(tokenizer):
    (prompt,) = dataset(tokenizer, "Hi", apply_chat_template_kwargs={"note": "<think>"})
    assert tokenizer.decode(prompt.token_ids) == RENDERED + "<think>"
    assert prompt.fields["raw_prompt"] == [{"role": "user", "content": "Hi"}]


def test_a_missing_or_failing_template_is_explained():
    with pytest.raises(ConfigError, match="apply_chat_template=false"):
        dataset(tiny.make_tokenizer(None), "Hi")
    with pytest.raises(DataError, match="line 1: cannot render the prompt: no system"):
        dataset(tiny.make_tokenizer("{{ raise_exception('no system') }}"), "Hi")
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}:"
    with pytest.raises(DataError, match="line 1: the chat template leaves out the role 'human'"):
        dataset(tiny.make_tokenizer(only_users), [{"role": "human", "content": "Hi"}])


@pytest.mark.parametrize(
    ("mode", "limit", "kept"), [("left", 5, "56789"), ("right", 5, "01234"), ("middle", 5, "01789"), ("middle", 1, "9")]
)
def test_truncation(tokenizer, mode, limit, kept):
    prompts = dataset(tokenizer, "0123456789", "x", apply_chat_template=False, truncation=mode, max_prompt_length=limit)
    assert [tokenizer.decode(prompt.token_ids) for prompt in prompts] == [kept, "x"]


def test_overlong_prompts_are_counted_after_the_template(tokenizer):
    limit = len(tokenizer(RENDERED)["input_ids"])
    with pytest.raises(DataError, match=f"line 2: the prompt has {limit + 1} tokens"):
        dataset(tokenizer, "Hi", "Hi!", max_prompt_length=limit)
    filtered = dataset(tokenizer, "Hi!", "Hi", max_prompt_length=limit, filter_overlong_prompts=True)
    assert ([prompt.place for prompt in filtered], filtered.dropped) == (["rows.jsonl, line 2"], 1)
    with pytest.raises(DataError, match="Every prompt"):
        dataset(tokenizer, "Hi!", max_prompt_length=limit, filter_overlong_prompts=True)


def test_changing_a_drawn_row_does_not_change_the_data(tokenizer):
    prompts = dataset(tokenizer, "Hi")
    prompts[0].fields["extra_info"]["seen"] = True
    assert prompts[0].fields["extra_info"] == {}


def test_each_epoch_has_its_own_order_and_drops_the_partial_batch():
    draws = list(iter(PromptSampler(11, 4, epochs=2, shuffle=True, seed=0).draw, None))
    first, second = ([draw.row for draw in draws if draw.epoch == epoch] for epoch in range(2))
    assert len(set(first)) == len(set(second)) == 8 and first != second
    assert [draw.number for draw in draws] == list(range(16))
    assert draws != list(iter(PromptSampler(11, 4, 2, True, seed=1).draw, None))
    assert [draw.row for draw in iter(PromptSampler(5, 2, 2, False, 0).draw, None)] == [0, 1, 2, 3] * 2


@given(taken=st.integers(0, 26))
def test_the_sampler_resumes_anywhere(taken):
    unbroken, resumed = (PromptSampler(9, 4, epochs=3, shuffle=True, seed=7) for _ in range(2))
    for _ in range(taken):
        unbroken.draw()
    resumed.load_state_dict(unbroken.state_dict())
    assert list(iter(resumed.draw, None)) == list(iter(unbroken.draw, None))


def test_the_sampler_refuses_too_little_or_changed_data():
    with pytest.raises(DataError, match="larger than the data set, which has 3 rows"):
        PromptSampler(3, 4, 1, True, 0)
    with pytest.raises(CheckpointError, match="trained on 9 rows"):
        PromptSampler(8, 4, 1, True, 0).load_state_dict(PromptSampler(9, 4, 1, True, 0).state_dict())
