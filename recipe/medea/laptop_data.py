"""Writes sft.jsonl, train.jsonl and val.jsonl for laptop.sh: invented videos, of which only the title is given.

python -m recipe.medea.laptop_data data/medea-laptop

Rows come in pairs, a good video and a bad one on one topic, so a batch of them rewards no favourite label.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hpo.data.writing import draw_for, write_rows
from recipe.medea.make_data import COMMENTS, STANCES

_TOPICS = ("bread", "chess", "guitar", "tea", "yoga", "maths", "soup", "golf", "piano", "coffee", "tennis", "history")
_UNSEEN_TOPICS = ("pasta", "poker", "violin", "wine", "running", "physics", "salad", "fishing")
_TITLES = {
    "High": ("A clear guide to {}", "An excellent {} lesson", "Helpful notes on {}", "A lovely {} class"),
    "Low": ("A cheap {} scam", "An awful {} rant", "Annoying {} spam", "A fake {} advert"),
}
_SYSTEM = "Imagine 2 comments on the video in <think>. Then say High or Low."


def rows_of_a_topic(draw: random.Random, topic: str, for_sft: bool) -> Iterator[dict[str, Any]]:
    for label, titles in _TITLES.items():
        request = f"Video: {draw.choice(titles).format(topic)}"
        prompt = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": request}]
        comments = [text.format(topic) for text in draw.sample(COMMENTS[label], 4)]
        if for_sft:
            # The comments suit the video. Each label follows them once, so it is right only by chance.
            imagined = "".join(f"【{text}】({STANCES[label]}评论{n})" for n, text in enumerate(comments[:2], 1))
            yield {"prompt": prompt, "responses": [f"<think>{imagined}</think>{guess}" for guess in _TITLES]}
        else:
            yield {
                "data_source": "medea",
                "prompt": prompt,
                "reward_model": {"ground_truth": label},
                "extra_info": {"real_comments": comments},
            }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    splits = {}
    for split, pairs, topics in (("sft", 48, _TOPICS), ("train", 128, _TOPICS), ("val", 16, _UNSEEN_TOPICS)):
        draw = draw_for(options.seed, split)
        splits[split] = [
            row for _ in range(pairs) for row in rows_of_a_topic(draw, draw.choice(topics), split == "sft")
        ]
    write_rows(parser, options.folder, splits)


if __name__ == "__main__":
    main()
