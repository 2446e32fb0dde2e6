"""Rows with images, as users really store them."""

import base64
import csv
import threading
import tracemalloc
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hpo.config.schema import DataConfig
from hpo.data.dataset import PromptDataset, load_records
from hpo.errors import DataError
from hpo.images.token_ids import by_key, pictures_in
from tests.support.runs import write_jsonl
from tests.support.vision import Shown, file_bytes, noise

PICTURE = noise(1)
PNG = file_bytes(PICTURE)
URI = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
TEXT = {"type": "text", "text": "What?"}


@pytest.fixture(scope="module")
def shown(vision_folder):
    return Shown(vision_folder())


@pytest.fixture
def load(shown, tmp_path):
    """The data set of some rows or of a file. Beside it lie a.png and `my pictures/b.png`."""
    (tmp_path / "my pictures").mkdir()
    for name in ("a.png", "my pictures/b.png"):
        (tmp_path / name).write_bytes(PNG)

    def dataset(rows, model=shown, **settings):
        file = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config = DataConfig(train_files=[str(file)], **settings)
        return PromptDataset(load_records(config, training=True), model.tokenizer, config, vision=model.vision)

    return dataset


def row(*cells, text="<image>What?"):
    return {"prompt": [{"role": "user", "content": text}], "images": list(cells)}


def test_every_form_of_a_cell_or_a_part_gives_the_same_prompt(load, tmp_path):
    other = tmp_path / "my pictures/b.png"
    cells = ["a.png", "./my pictures/b.png", str(other), other.as_uri(), f"file://{other}", URI]
    cells += [
        {"image": "a.png"},
        {"image_url": URI},
        {"path": "a.png", "bytes": None},
        {"bytes": URI.partition(",")[2]},
    ]
    parts = [{"type": "image", "image": "a.png"}, {"type": "image_url", "image_url": {"url": URI, "detail": "low"}}]
    rows = [*map(row, cells), *(row(text=[part, TEXT]) for part in parts), row("a.png", text=[{"type": "image"}, TEXT])]
    rows += [{"prompt": "<image>What?", "images": "a.png"}]
    first, *others = load(rows).prompts(range(len(rows)))
    assert np.array_equal(first.images[0].to_pil(), PICTURE) and (first.token_ids < 0).sum() == 6
    assert all(np.array_equal(each.token_ids, first.token_ids) and each.images == first.images for each in others)
    assert "images" not in first.fields and first.fields["raw_prompt"][0]["content"][0]["image"] == first.images[0]


def test_parquet_and_csv_give_what_json_does_and_rows_without_images_mix_in(load, tmp_path):
    rows = [row("a.png"), row(text="<image> is only text here.")]
    wanted = load(rows).prompts([0, 1])
    stored = [row({"bytes": PNG, "path": "gone.png"}), rows[1]]
    pq.write_table(pa.Table.from_pylist(stored), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="") as file:  # As pandas writes lists.
        csv.writer(file).writerows([rows[0].keys(), *(each.values() for each in rows)])
    for name in ("rows.parquet", "rows.csv"):
        for got, want in zip(load(tmp_path / name).prompts([0, 1]), wanted, strict=True):
            assert np.array_equal(got.token_ids, want.token_ids)
    assert not wanted[1].images and wanted[1].token_ids.min() >= 0


def test_placeholders_take_the_images_in_order_across_messages(load, shown, tmp_path):
    noise(2, 16, 32).save(tmp_path / "tall.png")
    talk = [{"role": "system", "content": "See <image>."}, {"role": "user", "content": "<image><image>?"}]
    prompt = load([{"prompt": talk, "pictures": ["tall.png", "a.png", "tall.png"]}], image_key="pictures")[0]
    assert [each.tokens for each in pictures_in(prompt.token_ids, by_key(prompt.images))] == [8, 6, 8]


def test_a_cell_may_set_its_own_size(load):
    cells = [{"resized_width": 16, "resized_height": 32}, {"max_pixels": 128}, {"min_pixels": 1000}]
    prompts = load([row({"image": "a.png", **each}) for each in cells]).prompts(range(3))
    assert [(each.images[0].width, each.images[0].height) for each in prompts] == [(16, 32), (8, 8), (40, 32)]
    assert len({each.images[0].key for each in prompts}) == 3


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_bytes(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif)


def palette_with_a_hole():
    image = Image.new("P", (24, 16), 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    return file_bytes(image, transparency=1)


PLAIN = partial(Image.new, size=(24, 16))


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (file_bytes(PLAIN("RGB", color=(200, 30, 90)), "JPEG"), (200, 30, 90)),
        (file_bytes(PICTURE, "WEBP", lossless=True), PICTURE),
        (file_bytes(PLAIN("L", color=77)), 77),
        (file_bytes(PLAIN("I;16", color=77 * 257)), 77),
        (file_bytes(PLAIN("1", color=1)), 255),
        (file_bytes(PLAIN("RGB", color=(0, 102, 204)).convert("P"), "GIF"), (0, 102, 204)),
        (palette_with_a_hole(), 255),
        (file_bytes(PLAIN("RGBA", color=(0, 0, 0, 0))), 255),
        (file_bytes(PLAIN("LA", color=(0, 128))), 127),
        (file_bytes(PLAIN("CMYK", color=(255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (turned(), PICTURE),
    ],
    ids=["jpeg", "webp", "grey", "16 bits", "1 bit", "palette", "clear palette", "clear", "half clear", "cmyk", "exif"],
)
def test_an_ordinary_picture_is_what_a_viewer_shows(load, tmp_path, data, wanted):
    (tmp_path / "no extension").write_bytes(data)
    pixels = np.asarray(load([row("no extension")])[0].images[0].to_pil(), dtype=int)
    assert pixels.shape == (16, 24, 3) and np.abs(pixels - np.asarray(wanted)).max() <= 2


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row("gone.png"), r"gone.png\): No such file"),
        (row("my pictures"), "Is a directory"),
        (row("rows.jsonl"), "damaged, or in none of the formats PNG"),
        (row("data:image/png;base64,A"), "not valid base64"),
        (row("thin.png"), "at most 200 times"),
        (row("large.png"), r"100 x 100 pixels, over data.max_image_pixels=5000"),
        (row("float.tiff"), "32-bit"),
        (row("cut.png"), "truncated"),
        (row("cut.jpg"), "truncated"),
        (row("a.png", "a.png"), "has 2 images, and its prompt has 1 place"),
        (row("a.png", text="What?"), "has 1 image, and its prompt has 0 places"),
        (row(text=[{"type": "image"}]), "has 0 images, and its prompt has 1 place"),
        (row(None), "must be a path"),
        (row({"file": "a.png"}), "needs one of bytes"),
        (row({"image": "a.png", "max_pixels": "many"}), "max_pixels must be a positive number"),
        (
            row("http://user:secret@127.0.0.1:9/a.png?key=secret"),
            r"http://127.0.0.1:9/a.png is remote.*fetch_image_urls",
        ),
        (row(text="<video>") | {"videos": ["a.mp4"]}, "it has videos.*frames as images"),
        (row(text="<audio>") | {"audios": ["a.wav"]}, "it has audios"),
        (row(text=[{"type": "video", "video": "a.mp4"}]), "is video.*frames as images"),
        (row(text=[{"type": "input_audio"}]), "is audio"),
    ],
)
def test_a_bad_row_is_refused_by_name(load, tmp_path, bad, message):
    PLAIN("L", size=(402, 2)).save(tmp_path / "thin.png")
    PLAIN("L", size=(100, 100)).save(tmp_path / "large.png")
    PLAIN("F").save(tmp_path / "float.tiff")
    (tmp_path / "cut.png").write_bytes(PNG[:-200])
    (tmp_path / "cut.jpg").write_bytes(file_bytes(noise(1, 64, 64), "JPEG")[:-200])
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{message}"):
        load([row("a.png"), bad], max_image_pixels=5000).prompts([0, 1])


def test_a_url_is_fetched_once_if_that_is_switched_on(load, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        dataset = load([row(f"{address}/a.png")], fetch_image_urls=True)
        assert dataset[0].images[0].data == dataset[0].images[0].data == PNG and asked == ["/a.png"]
        with pytest.raises(DataError, match=r"line 1: .*gone.png.*404"):
            load([row(f"{address}/gone.png")], fetch_image_urls=True)
        server.shutdown()


def test_memory_does_not_hold_the_images(load, tmp_path):
    rows = [row({"bytes": file_bytes(noise(seed, 256, 256), "BMP")}) for seed in range(40)]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    load(file)  # Whatever is imported or cached on first use.
    tracemalloc.start()
    dataset = load(file)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < file.stat().st_size / 20 and dataset[39].images[0].data == rows[39]["images"][0]["bytes"]


def test_the_limit_on_length_counts_image_tokens(load):
    rows = [row("a.png"), row("a.png", "a.png", text="<image><image>What?")] * 150
    length = len(load(rows[:1])[0].token_ids)
    assert load(rows, max_prompt_length=length, filter_overlong_prompts=True).dropped == 150
    with pytest.raises(DataError, match=f"line 2: the prompt has {length + 8} tokens"):
        load(rows, max_prompt_length=length)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "idefics3"])
@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_truncation_keeps_a_picture_whole_with_its_markup_or_drops_it(load, vision_folder, name, side):
    model, rows = Shown(vision_folder(name)), [row("a.png", "a.png", text="One<image>two<image>three")]
    whole, counts = load(rows, model)[0], set()
    markup = (whole.token_ids >= 260).sum() // 2
    for limit in range(1, len(whole.token_ids)):
        ids = load(rows, model, max_prompt_length=limit, truncation=side)[0].token_ids
        counts.add(count := len(pictures_in(ids, by_key(whole.images))))
        assert len(ids) <= limit and (name == "gemma3" or (ids >= 260).sum() == count * markup)
        assert name != "gemma3" or (ids == 260).sum() == (ids == 261).sum() == count
    assert counts >= {0, 1}
