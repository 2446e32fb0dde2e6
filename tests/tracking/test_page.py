"""The report as headless Chromium shows it."""

import html
import math
import os
import re
import shutil
import subprocess

import pytest
import yaml

from hpo.agents import Environment, Step
from hpo.batch.groups import Group
from hpo.tracking.report import find_runs, write_report
from hpo.tracking.samples_file import SamplesFile
from hpo.trainer.report.excerpts import excerpts
from tests.support.episodes import play
from tests.support.runs import ROLLOUT, write_jsonl
from tests.support.vision import Shown, noise

MARKUP = '</script><!--<script>document.body.remove()</script><img src="x.png"> $style &amp;'
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
FLAGS += " --disable-component-update --enable-logging=stderr --dump-dom"


class Quotes(Environment):
    def step(self, action):
        return Step("Again.", 0.25, action == "last", {MARKUP: MARKUP})


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tokenizer):
    """A short run with markup in all its text, and a long one with no samples."""
    short, long = (tmp_path_factory.mktemp(name, numbered=False) for name in ("short-run", "long-run"))
    times = {"timing_s/step": 4, "timing_s/gen": 2, "timing_s/update_actor": 1, "timing_s/save_checkpoint": 4}
    common = {"actor/entropy": math.nan, "actor/ppo_kl": 0, f"val-core/{MARKUP}/acc/mean@1": 0.5, **times}
    common |= {"perf/tokens_computed": 100, "perf/tokens_saved": 300}
    for folder, scores in {short: [0.25, math.inf, None, 1e308, 0.75], long: range(3000)}.items():
        rows = [{"step": step, "critic/score/mean": score, **common} for step, score in enumerate(scores, 1)]
        write_jsonl(folder / "metrics.jsonl", rows)
        (folder / "config.yaml").write_text(yaml.safe_dump({"a": {"same": MARKUP, "steps": len(scores)}}))
    script = [f"{MARKUP}\x1b\u202e", "last"]
    samples, _ = play(tokenizer, Quotes, script, f"{ROLLOUT}.n=2", reward_model={"ground_truth": MARKUP})
    samples[1].error = MARKUP
    file = SamplesFile(short)
    for step, split in [(1, "training"), (1, "validation"), (5, "validation"), (5, "training")]:
        groups = [Group(f"{split}-{step}-{index}", samples[index:]) for index in (0, 1)]
        file.add(step, split, excerpts(groups, tokenizer, trains=split == "training"))
    return short, long


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """The page's body once its script has run."""
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        (pytest.fail if "HPO_REQUIRE_BROWSER" in os.environ else pytest.skip)("needs Chromium on PATH")
    folder = tmp_path_factory.mktemp("browser")
    command = [browser, *FLAGS.split(), f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]

    def shown(runs, fragment="", thumbnails=0):
        write_report(runs, page := folder / "page.html")
        done = subprocess.run([*command, f"{page.as_uri()}#{fragment}"], capture_output=True, text=True, timeout=100)
        # An exception would be logged there, and so would a request, which the page's policy refuses.
        assert done.returncode == 0 and "CONSOLE" not in done.stderr, done.stderr
        assert "default-src 'none'" in done.stdout
        body = done.stdout.partition("<body>")[2].partition('<script type="application/json"')[0]
        body, found = re.subn(r'<img src="data:image/jpeg;base64,[\w+/=]+"', "<thumbnail", body)
        assert found == thumbnails and not re.search(r"NaN|Infinity|undefined|<img|<script", body)
        return body

    return shown


def texts(body, opening):
    return [html.unescape(text) for text in re.findall(f"{opening}>([^<]*)<", body)]


def test_a_run_has_curves_times_and_episodes_whose_text_stays_text(show, folders):
    body = show(folders[:1])
    assert texts(body, "<h3") == [
        "Reward",
        "Validation",
        "Length",
        "Entropy",
        "KL",
        "Engine mismatch",
        "Any metric",
        "Time",
        "Samples",
    ]
    assert re.fullmatch(r"M[\d.,]+M[\d.,]+L[\d.,]+", re.search('class="line" d="(.*?)"', body)[1])
    assert re.search(r'Tokens saved</div><b><span class="muted">1,?500 · </span>75%', body)
    assert texts(body, 'class="bad"') == ["2 values not finite", *["5 values not finite"] * 2]
    shares = dict(re.findall(r"</i>([\w ]+) <b>([\d.]+)%", body))
    assert shares == {"generation": "25.0", "actor update": "12.5", "other": "12.5", "saving": "50.0"}

    replies = [MARKUP + r"\u{1b}\u{202e}<|im_end|>", "last<|im_end|>"]
    assert texts(body, 'class="sampled trained"') == replies == texts(body, 'class="sampled"')[1:]
    assert "Again." in texts(body, 'class="observed"')[1]
    assert texts(body, 'class="tag"')[:2] == ["turn 1, reward 0.25", "turn 2, reward 0.25"]
    assert texts(body, r'class="score (?:level|failed)"') == ["0.5", "failed"] and texts(
        body, 'class="text error"'
    ) == [MARKUP]
    assert {"training-5-0", MARKUP} <= set(texts(body, "<b")) and f"{MARKUP}: {MARKUP}" in texts(body, "<bdi")


def test_a_comparison_shows_both_runs_their_differing_keys_and_the_chosen_group(show, folders):
    body = show(folders, "split=validation&step=1&group=1")
    assert texts(body.partition('id="curves"')[0], "<td") == ["a.steps", "5", "3000"]
    reward = body.partition("<h3>Reward")[2].partition("</figure>")[0]
    assert reward.count('class="line"') == 2 and texts(reward, "<b") == ["0.75", "2999"]
    assert {"Time of short-run", "Time of long-run"} <= set(texts(body, "<h3")) and body.count("<rect") == 4 * (5 + 120)
    assert "validation-1-1" in texts(body, "<b") and texts(body, r'class="score \w+"') == ["failed"]


def test_a_run_that_ended_before_its_first_step_has_a_page(show, tmp_path):
    assert texts(show([tmp_path]), 'class="empty"') == [
        *["Not logged"] * 6,
        "No step was timed",
        "No samples were kept",
    ]


def test_a_group_shows_thumbnails_of_its_pictures(show, vision_folder, tmp_path):
    shown = Shown(vision_folder())
    parts = [{"type": "image", "image": shown.picture(noise(seed))} for seed in (1, 2, 1)]
    samples, _ = play(shown.tokenizer, None, ["A"], messages=[{"role": "user", "content": parts}], vision=shown.vision)
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "critic/score/mean": 1}])
    SamplesFile(tmp_path).add(1, "training", excerpts([Group("0", samples)], shown.tokenizer, trains=True))
    body = show([tmp_path], thumbnails=2)
    assert texts(body, '<figcaption class="muted"') == ["image 1", "image 2"]
    assert body.count("[image 1]") == 2 and "24 x 16 pixels, 6 tokens" in body


def test_seeds_are_one_curve_with_a_range_any_metric_has_a_chart_and_warning_signs_are_named(show, tmp_path):
    for name, seed, lr, top in [("a", 1, 1, 2), ("b", 2, 1, 4), ("other", 1, 2, 9)]:
        (folder := tmp_path / name).mkdir()
        rows = [{"step": n, "my/metric": top * n / 10, "training/equal_group_ratio": lr / 2} for n in range(1, 11)]
        write_jsonl(folder / "metrics.jsonl", rows)
        settings = {"trainer": {"seed": seed, "default_local_dir": name}, "a": {"lr": lr}}
        (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    body = show(find_runs([tmp_path]), "Any metric=my/metric")
    chart = body.partition("<h3>Any metric")[2].partition("</figure>")[0]
    assert (chart.count('class="line"'), chart.count('class="band"')) == (2, 1) and texts(chart, "<b") == ["3", "9"]
    assert "(2 to 4, 2 seeds) at step 10" in chart
    assert body.count('class="sign"') == 1 and "other: Most groups give no signal: in 100%" in body
