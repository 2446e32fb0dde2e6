import json
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpo.config.schema import DataConfig
from hpo.data.dataset import load_records
from hpo.data.readers import read_records
from hpo.errors import DataError
from tests.support.runs import question_rows, write_jsonl

ROWS = question_rows(3)
ROWS[0]["extra_info"] |= {"chunks": [{"id": 1}, {"text": "é\u2028x"}], "code": "007"}
ROWS[1]["extra_info"] |= {"weights": [0.5, 1.5]}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def fields(source, **options):
    return [record.fields for record in read_records(str(source), **options)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", LINES.encode()),
        ("lines.json", LINES.encode()),
        ("array.json", b"\n" + json.dumps(ROWS, indent=2).encode()),
        ("WINDOWS.JSONL", ("\n" + LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.jsonl", LINES.encode("utf-16")),
        ("wide.json", json.dumps(ROWS).encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_in_its_usual_forms(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert fields(tmp_path / name) == ROWS


def test_parquet_gives_plain_values_and_invents_no_keys(tmp_path):
    rows = [row | {"always_null": None} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert json.dumps(fields(tmp_path / "rows.parquet"), sort_keys=True) == json.dumps(rows, sort_keys=True)


def test_files_with_different_columns_join_and_the_cap_counts_them_all(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[:1]), tmp_path / "a.parquet")
    files = [str(tmp_path / "a.parquet"), str(write_jsonl(tmp_path / "b.jsonl", ROWS[1:]))]
    assert [r.fields for r in load_records(DataConfig(train_files=files), training=True)] == ROWS
    assert [r.fields for r in load_records(DataConfig(val_files=files, val_max_samples=2), training=False)] == ROWS[:2]


def test_hub_data_sets_by_name_subset_and_split(tmp_path, monkeypatch):
    for split, rows in {"train": ROWS[:2], "test": ROWS[2:]}.items():
        pq.write_table(
            pa.Table.from_pylist(rows, schema=pa.Table.from_pylist(ROWS).schema), tmp_path / f"{split}.parquet"
        )
    load, asked = datasets.load_dataset, []

    def load_from_folder(name, subset, split):
        asked.append((name, subset))
        return load(str(tmp_path), split=split, cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert fields("owner/sums-1.5") == ROWS[:2]
    assert fields("owner/sums:main@train[1:]") == ROWS[1:2]
    assert fields("owner/sums", hub_splits=("validation", "test")) == ROWS[2:]
    assert asked[:2] == [("owner/sums-1.5", None), ("owner/sums", "main")]
    with pytest.raises(DataError, match="has no validation split"):
        fields("owner/sums", hub_splits=("validation",))
    with pytest.raises(DataError, match="not a file here, and loading it from the hub failed"):
        fields("owner/sums@absent")


def test_the_generated_task_holds_its_test_out():
    train, test = ({str(row) for row in fields(f"generated:addition/{split}")} for split in ("train", "test"))
    assert (len(train), len(test), len(train | test)) == (68, 32, 100)


@pytest.mark.parametrize(
    ("third_line", "message"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'"text"', "a row must be an object"),
        (
            b'{"promt": "a"}',
            "the column 'prompt' (data.prompt_key) is missing. The row has: promt. Did you mean promt?",
        ),
        (b'{"prompt": 5}', "the prompt must be text or a list"),
        (b'{"prompt": []}', "the prompt is empty"),
        (b'{"prompt": [{"role": "user", "content": ""}]}', "the prompt is empty"),
        (b'{"prompt": [{"role": "User ", "content": "a"}]}', "message 1 of the prompt has the role 'User '"),
        (b'{"prompt": ["hello"]}', "message 1 of the prompt needs a role"),
        (b'{"prompt": [{"role": "user"}]}', "the content of message 1"),
        (b'{"prompt": [{"role": "user", "content": [{"type": "file"}]}]}', "message 1 of the prompt has a part"),
        (b'{"prompt": "a", "images": ["x.png"]}', "its column 'images' has 1 image, and its prompt has 0 places"),
        (b'{"prompt": "a", "reward_model": "7"}', "reward_model must be an object"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(tmp_path, third_line, message):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + third_line + b"\n")
    with pytest.raises(DataError, match=re.escape(f"rows.jsonl, line 3: {message}")):
        load_records(DataConfig(train_files=[str(tmp_path / "rows.jsonl")]), training=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "has no rows"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "", "reads files that end in"),
        ("a.json", '[\n{"prompt": "a"},\n{]', "line 3"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=message) as caught:
        load_records(DataConfig(train_files=[str(tmp_path / name)]), training=True)
    assert name in str(caught.value)


def test_plain_columns_become_verls_layout(tmp_path):
    files = [str(write_jsonl(tmp_path / "qa.jsonl", [{"question": "Why?", "answer": 0}]))]
    (record,) = load_records(DataConfig(train_files=files, prompt_key="question", label_key="answer"), training=True)
    assert (record.fields["reward_model"], record.fields["data_source"]) == ({"ground_truth": 0}, "unknown")
    with pytest.raises(DataError, match=r"line 1: the column 'label' \(data.label_key\) is missing"):
        load_records(DataConfig(train_files=files, prompt_key="question", label_key="label"), training=True)
