"""Writes train.jsonl and val.jsonl of invented videos with comments, to run MEDEA without a download.

python -m recipe.medea.make_data data/medea --comments 15
python -m recipe.medea.make_data data/medea-vision --images
"""

import argparse
import base64
import io
import random
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from hpo.data.writing import write_splits

_TOPICS = ("bread", "chess", "guitar", "tea", "yoga", "maths")
_TITLES = {"High": ("A clear guide to {}", "Careful notes on {}"), "Low": ("Shocking {} trick", "Buy my {} course")}
COMMENTS = {
    "High": ("great {} tips", "so clear", "I love {}", "very useful", "thank you"),
    "Low": ("bad {} advice", "just an ad", "too loud", "not about {}", "boring"),
}
_FRAMES = 7
STANCES = {"High": "支持", "Low": "反对"}


def make_row(draw: random.Random, comments: int) -> dict[str, Any]:
    topic, label, guess = draw.choice(_TOPICS), draw.choice(list(_TITLES)), draw.choice(list(_TITLES))
    request = (
        f"Video: {draw.choice(_TITLES[label]).format(topic)}\n"
        f"In <think></think>, imagine {comments} comments like 【text】(支持评论1). Then say High or Low."
    )
    imagined = [
        f"【{draw.choice(COMMENTS[kind]).format(draw.choice(_TOPICS))}】({STANCES[kind]}评论{number})"
        for number, kind in enumerate(draw.choices(list(_TITLES), k=comments), 1)
    ]
    return {
        "data_source": "medea",
        "prompt": [{"role": "user", "content": request}],
        "reward_model": {"ground_truth": label},
        "extra_info": {"real_comments": [text.format(topic) for text in draw.sample(COMMENTS[label], 4)]},
        # A well-formed response that is correct only by chance, for examples/fit_format.py.
        "demonstration": f"<think>{''.join(imagined)}</think>{guess}",
    }


def with_images(row: dict[str, Any], draw: random.Random, side: int) -> dict[str, Any]:
    """Add a cover with the title, and seven frames of a moving ball. It jumps about in a video of low quality."""
    (message,), is_calm = row["prompt"], row["reward_model"]["ground_truth"] == "High"
    colour = tuple(draw.randrange(96, 256) for _ in range(3))
    cover = Image.new("RGB", (side, side), colour)
    title = message["content"].splitlines()[0].removeprefix("Video: ")
    ImageDraw.Draw(cover).text((side / 2, side / 2), title, "black", anchor="mm", font_size=max(side // 16, 6))
    images, height = [cover], draw.uniform(0.2, 0.8)
    for frame in range(1, _FRAMES + 1):
        x, y = (frame / (_FRAMES + 1), height) if is_calm else (draw.uniform(0.1, 0.9), draw.uniform(0.1, 0.9))
        images.append(Image.new("RGB", (side, side), colour))
        ImageDraw.Draw(images[-1]).ellipse([side * each for each in (x - 0.1, y - 0.1, x + 0.1, y + 0.1)], "black")
    content = f"Cover: <image>\nFrames: {'<image>' * _FRAMES}\n{message['content']}"
    return row | {"prompt": [message | {"content": content}], "images": [*map(_data_uri, images)]}


def _data_uri(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _row(draw: random.Random, options: argparse.Namespace) -> dict[str, Any]:
    row = make_row(draw, options.comments)
    return with_images(row, draw, options.image_size) if options.images else row


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--comments", type=int, default=15, help="comments that the prompt asks for")
    parser.add_argument("--images", action="store_true", help="add each video's cover and seven frames")
    parser.add_argument("--image-size", type=int, default=448, help="their side in pixels")
    write_splits(parser, argv, _row)


if __name__ == "__main__":
    main()
