"""The layouts of SFT's rows, their lengths, and what is said of a bad one."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpo.data.lengths import SAMPLE
from hpo.errors import DataError
from hpo.sft.replies import ReplyTexts
from tests.support.runs import write_jsonl
from tests.support.sft import chat, chat_rows, dataset_of, exchanges, samples_of, trained_texts

END = "<|im_end|>"
GOOD = {"messages": chat("Q", "A")}
SAMPLED = {
    "prompt": "Q",
    "responses": ["a", "b", "c", "d"],
    "scores": [1, 0, None, 1],
    "finished": [True] * 3 + [False],
}


@pytest.fixture
def file(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (GOOD, {}),
        ({"messages": json.dumps(GOOD["messages"])}, {}),
        ({"talk": chat("Q", "A")}, {"messages_key": "talk"}),
        ({"question": "Q", "answer": "A"}, {}),
        ({"prompt": chat("Q"), "response": "A"}, {}),
        ({"prompt": chat("Q"), "completion": chat("Q", "A")[1:]}, {}),
        ({"prompt": "Q", "completion": json.dumps(chat("Q", "A")[1:])}, {}),
        ({"messages": chat("Q"), "responses": ["A", "B"], "scores": "[1.0, None]"}, {"min_score": 1}),
        ({"talk": chat("Q", "A"), "prompt": "Not", "responses": ["this"]}, {"messages_key": "talk"}),
        ({"prompt": "Q", "responses": ["A", "B"], "chats": [None, []]}, {}),
        (GOOD, {"min_score": 1}),
        ({"in": "Q", "out": "A", "messages": chat("Not", "this")}, {"prompt_key": "in", "response_key": "out"}),
        ({"question": "Q", "answer": "A", "messages": chat("Not", "this")}, {"use_messages": False}),
        (
            {"extra_info": {"q": "Q", "a": "A"}},
            {
                "prompt_key": "extra_info",
                "response_key": "extra_info",
                "prompt_dict_keys": ["q"],
                "response_dict_keys": ["a"],
            },
        ),
    ],
)
def test_each_layout_gives_the_same_episode(file, tokenizer, row, settings):
    (sample,) = samples_of(dataset_of(file(row), tokenizer, **settings))
    assert exchanges(sample, tokenizer) == [(f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n", f"A{END}")]


def test_parquet_and_a_spreadsheets_csv_give_what_json_does(file, tokenizer, tmp_path):
    pq.write_table(pa.Table.from_pylist(chat_rows(3)), tmp_path / "rows.parquet")
    assert trained_texts(tmp_path / "rows.parquet", tokenizer) == trained_texts(file(*chat_rows(3)), tokenizer)
    (tmp_path / "rows.csv").write_text("Question;Answer\r\n1 + 6?;007\r\n", encoding="utf-8-sig")
    assert trained_texts(tmp_path / "rows.csv", tokenizer) == [[f"007{END}"]]


def test_only_the_completion_and_replies_with_a_weight_are_trained(file, tokenizer):
    weighted = chat("Q", "no", "Q", "yes")
    weighted[1]["weight"] = 0
    rows = [{"messages": weighted}, {"prompt": chat("Q", "no", "Q"), "response": "yes"}]
    rows.append({"messages": chat("Q", "Hello", "Q", "yes", "Thanks")[1:]})
    assert trained_texts(file(*rows), tokenizer) == [[f"yes{END}"]] * 3


def test_without_a_template_the_response_and_the_end_token_follow_the_prompt(file, tokenizer):
    (sample,) = samples_of(dataset_of(file({"prompt": "1 + 1 =", "response": 2}), tokenizer, apply_chat_template=False))
    assert exchanges(sample, tokenizer) == [("1 + 1 =", f"2{END}")]


@pytest.mark.parametrize(("least", "kept"), [(None, "abc"), (0, "ab"), (1, "a")])
def test_generated_samples_are_chosen_by_their_score_and_never_if_cut_short(file, tokenizer, capsys, least, kept):
    assert trained_texts(file(SAMPLED), tokenizer, min_score=least) == [[f"{each}{END}"] for each in kept]
    assert "1 because they did not finish" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"messages": chat("Q")}, {}, "nothing to train.*: user"),
        ({"messages": []}, {}, "nothing to train"),
        ({"messages": [{"role": "user", "content": "Q"}, {"role": "gpt", "content": "A"}]}, {}, "user, gpt"),
        ({"messages": [{"from": "human", "value": "Q"}]}, {}, "each with a role and content"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, {}, "weight must be"),
        ({"messages": chat("Q", "\ud800")}, {}, "cannot render"),
        ({"text": "Q"}, {}, "needs a chat .* has: text"),
        ({"prompt": "Q"}, {}, "data.response_key"),
        ({"prompt": "Q", "response": {"a": 1}}, {}, "must be text"),
        (GOOD | {"enable_thinking": "maybe"}, {}, "enable_thinking must be"),
        (GOOD | {"images": ["a.png"]}, {}, "1 image"),
        (SAMPLED | {"scores": [1]}, {}, "an entry for each of the 4"),
        ({"prompt": "Q", "responses": ["A"]}, {"min_score": 1}, "min_score needs scores"),
        ({"messages": chat("Q", "A" * 40)}, {"max_length": 40}, "61 tokens, over data.max_length=40"),
    ],
)
def test_a_bad_row_is_named(file, tokenizer, row, settings, message):
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{message}"):
        dataset_of(file(GOOD, row), tokenizer, **settings)


def test_a_score_to_choose_by_must_exist_and_leave_something(file, tokenizer, sft):
    with pytest.raises(DataError, match="is for the samples of `hpo generate`"):
        sft.run("data.min_score=1")
    with pytest.raises(DataError, match=r"Every response .* 3 because they score under data.min_score=2"):
        dataset_of(file(SAMPLED), tokenizer, min_score=2)


@pytest.mark.parametrize(
    ("side", "want"),
    [("right", ["first" + END, "sec"]), ("left", ["st" + END, "second" + END]), ("middle", ["f", "second" + END])],
)
def test_a_long_row_is_cut_on_the_side_that_was_asked_for(file, tokenizer, side, want):
    length = {"right": 50, "left": 32, "middle": 42}[side]
    path = file({"messages": chat("Q", "first", "Q", "second")})
    assert trained_texts(path, tokenizer, max_length=length, truncation=side) == [want]


def test_a_row_that_truncation_empties_is_named_and_left_out(file, tokenizer, capsys):
    path = file(GOOD, {"messages": chat("Q" * 40, "A")})
    assert len(dataset_of(path, tokenizer, max_length=30, truncation="right")) == 1
    assert "nothing to train, and are left out: " + f"{path}, line 2" in capsys.readouterr().err
    assert dataset_of(path, tokenizer, max_length=30, filter_overlong_prompts=True).dropped == 1


def test_start_up_tokenises_only_the_rows_that_may_be_too_long(file, tokenizer, monkeypatch):
    calls, real = [], ReplyTexts.exchanges
    monkeypatch.setattr(ReplyTexts, "exchanges", lambda *arguments: calls.append(1) or real(*arguments))
    with pytest.raises(DataError, match=f"line {2 * SAMPLE + 1}: .* over data.max_length"):
        dataset_of(file(*[GOOD] * 2 * SAMPLE, {"messages": chat("Q", "A" * 2000)}), tokenizer)
    assert len(calls) == 17
