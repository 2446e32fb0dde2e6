"""Writes sft.jsonl, train.jsonl and val.jsonl for laptop.sh: documents of three chunks, each about one person's box.

python -m recipe.longrl.laptop_data data/longrl-laptop

Three rows in a row ask about each person of one document, so a batch of them rewards no favourite chunk or colour.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hpo.data.writing import draw_for, write_rows

_CHUNKS = 3
_NAMES = ("Ada", "Ben", "Carl", "Dan", "Eve", "Fred", "Grace", "Henry", "Ivy", "Joe", "Kate", "Leo", "Mary", "Nick")
_UNSEEN_NAMES = ("Oscar", "Paul", "Rose", "Sam", "Tom", "Victor", "Wendy", "Zoe")
_COLOURS = ("red", "blue", "green", "white", "black", "grey", "pink", "brown")
_SYSTEM = "Quote the evidence, cite it in <useful_chunks>, then answer in <answer>."


def rows_of_a_document(draw: random.Random, names: Sequence[str], for_sft: bool) -> Iterator[dict[str, Any]]:
    people, colours = draw.sample(names, _CHUNKS), draw.sample(_COLOURS, _CHUNKS)
    facts = [f"{name} has a {colour} box." for name, colour in zip(people, colours, strict=True)]
    document = "\n".join(f"<CHUNK_{number}>{fact}</CHUNK_{number}>" for number, fact in enumerate(facts))
    for number, name in enumerate(people):
        question = f"What colour is {name}'s box?"
        prompt = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": f"{document}\n{question}"}]
        if for_sft:
            # The quote is right. Each citation and each colour follows it once, so both are right only by chance.
            quote = f"<CHUNK_{number}>{facts[number]}</CHUNK_{number}>"
            responses = [
                f"{quote}<useful_chunks><CHUNK_{cited}></useful_chunks><answer>{colour}</answer>"
                for cited, colour in enumerate(draw.sample(colours, _CHUNKS))
            ]
            yield {"prompt": prompt, "responses": responses}
        else:
            yield {
                "data_source": "longrl/boxes",
                "prompt": prompt,
                "reward_model": {"ground_truth": colours[number]},
                "extra_info": {"ref_chunks": [number], "ref_chunks_text": [facts[number]], "question": question},
            }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    splits = {}
    for split, documents, names in (("sft", 12, _NAMES), ("train", 128, _NAMES), ("val", 16, _UNSEEN_NAMES)):
        draw = draw_for(options.seed, split)
        splits[split] = [row for _ in range(documents) for row in rows_of_a_document(draw, names, split == "sft")]
    write_rows(parser, options.folder, splits)


if __name__ == "__main__":
    main()
