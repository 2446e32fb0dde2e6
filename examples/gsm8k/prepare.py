"""Write GSM8K (Cobbe et al., 2021; MIT licence) as train.parquet and test.parquet, in verl's layout.

python examples/gsm8k/prepare.py data/gsm8k                  # from the hub, with the `hub` extra
python examples/gsm8k/prepare.py data/gsm8k --source FOLDER  # from its train.jsonl and test.jsonl
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hpo.data.readers import Record, read_records
from hpo.errors import DataError, HpoError

INSTRUCTION = 'Work it out step by step, then give the final number after "####".'


def convert(record: Record, split: str, index: int) -> dict[str, Any]:
    question, answer = record.fields.get("question"), record.fields.get("answer")
    if not isinstance(question, str) or not isinstance(answer, str) or "####" not in answer:
        raise DataError(f"{record.place}: expected a question, and an answer that ends with '#### number'.")
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"{question} {INSTRUCTION}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer.rpartition("####")[2].strip().replace(",", "")},
        "extra_info": {"split": split, "index": index},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--source", type=Path, help="a folder with train.jsonl and test.jsonl")
    options = parser.parse_args()
    for split in ("train", "test"):
        source = str(options.source / f"{split}.jsonl") if options.source else f"openai/gsm8k:main@{split}"
        rows = [convert(record, split, index) for index, record in enumerate(read_records(source))]
        if not rows:
            raise DataError(f"{source} has no rows.")
        options.output.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), options.output / f"{split}.parquet")
        print(f"{options.output / split}.parquet: {len(rows):,} rows")


if __name__ == "__main__":
    try:
        main()
    except HpoError as error:
        sys.exit(f"Error: {error}")
