"""Write Geometry3K (Lu et al., 2021; MIT licence) as train.parquet and test.parquet, in verl's layout.

python examples/geometry3k/prepare.py data/geometry3k                  # from the hub, with the `hub` extra
python examples/geometry3k/prepare.py data/geometry3k --source FOLDER  # from its train.parquet and test.parquet
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hpo.data.readers import Record, read_records
from hpo.errors import DataError, HpoError

NAME = "hiyouga/geometry3k"
INSTRUCTION = r"Reason between <think> and </think> first. Then put the final answer in \boxed{}."


def convert(record: Record, split: str, index: int) -> dict[str, Any]:
    problem, answer, images = (record.fields.get(name) for name in ("problem", "answer", "images"))
    if not isinstance(problem, str) or not isinstance(answer, str) or not images:
        raise DataError(f"{record.place}: expected a problem, an answer and images.")
    return {
        "data_source": NAME,
        "prompt": [{"role": "user", "content": f"{problem} {INSTRUCTION}"}],  # The problem has the <image>.
        "images": images,
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"split": split, "index": index},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--source", type=Path, help="a folder with the hub's train.parquet and test.parquet")
    options = parser.parse_args()
    if options.source and options.source.resolve() == options.output.resolve():
        parser.error("the output would overwrite the source")
    for split in ("train", "test"):
        source = str(options.source / f"{split}.parquet") if options.source else f"{NAME}@{split}"
        rows = [convert(record, split, index) for index, record in enumerate(read_records(source))]
        options.output.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), options.output / f"{split}.parquet")
        print(f"{options.output / split}.parquet: {len(rows):,} rows")


if __name__ == "__main__":
    try:
        main()
    except HpoError as error:
        sys.exit(f"Error: {error}")
