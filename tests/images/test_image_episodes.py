"""Images in observations and in the results of tools."""

import json

import numpy as np
import pytest

from hpo.agents import Agent, Chat, Environment, Step
from hpo.batch.building import build_batch
from hpo.batch.groups import Group
from hpo.errors import ConfigError
from hpo.tools import ToolResponse
from hpo.tracking.samples_file import MAX_LINE_BYTES
from hpo.trainer.report.excerpts import excerpts
from tests.support.episodes import TURNS, play
from tests.support.runs import ROLLOUT
from tests.support.vision import Shown, noise

TOOLS = '''
from hpo.tools import ToolResponse
from tests.support.vision import noise

def zoom(seed: int):
    """Zoom in.

    Args:
        seed: Where.
    """
    return ToolResponse("<|image_pad|>Closer.", [noise(seed), noise(7)]) if seed else noise(0)
'''


@pytest.fixture(scope="module")
def shown(vision_folder):
    return Shown(vision_folder())


class Screen(Environment):
    def reset(self, prompt, seed):
        self.turn = 0
        return {"role": "user", "content": [{"type": "image", "image": noise(0)}, {"type": "text", "text": "Go."}]}

    def step(self, action):
        self.turn += 1
        return Step(noise(self.turn), 1.0, self.turn == 3)


def test_an_environment_shows_pictures_within_one_row(shown):
    samples, requests = play(shown.tokenizer, Screen, ["left"], f"{ROLLOUT}.n=2", vision=shown.vision)
    (row,) = samples[0].trajectory.rows
    assert [len(each.images) for each in requests if each.episode.endswith("/0")] == [1, 2, 3]
    assert [np.array_equal(each.to_pil(), noise(seed)) for seed, each in enumerate(requests[-1].images)] == [True] * 3
    assert (row.response_ids < 0).sum() == 12 and row.response_ids[row.sampled].min() >= 0
    one, other = build_batch([Group("0", samples)]).images
    assert all(ours is theirs for ours, theirs in zip(one, other, strict=True))  # So each is pickled once.
    samples[0].trajectory.train_observations(1)
    assert row.trained.sum() == (row.response_ids >= 0).sum() < len(row.trained)


def test_a_tool_returns_pictures_and_the_reward_reads_the_text(shown, tmp_path):
    (file := tmp_path / "zooming.py").write_text(TOOLS)
    calls = [f"<tool_call>{json.dumps({'name': 'zoom', 'arguments': {'seed': seed}})}</tool_call>" for seed in (0, 3)]
    seen = []

    def reward(solution_str, **_):
        seen.append(solution_str)
        return 1.0

    settings = [f"{TURNS}.tools={file}:zoom", "data.max_prompt_length=2000"]
    (sample,), requests = play(shown.tokenizer, None, [*calls, "done"], *settings, reward=reward, vision=shown.vision)
    assert [len(each.images) for each in requests] == [0, 1, 3] and len(sample.trajectory.rows) == 1
    assert sample.score == 1 and "tool\n<|image_pad|>Closer." in seen[0]  # The tool's own words stay text.


def test_an_agent_may_drop_earlier_pictures(shown):
    class Forgets(Agent):
        async def run(self, episode):
            chat = Chat(episode)
            for seed in range(3):
                chat.messages = [each for each in chat.messages if isinstance(each["content"], str)]
                chat.add("user", [{"type": "image", "image": noise(seed)}])
                await chat.reply()
            await episode.generate(
                np.concatenate([shown.tokenizer.encode("Anew"), episode.trajectory.rows[0].prompt_ids])
            )
            episode.reward(1)

    (sample,), requests = play(shown.tokenizer, Forgets, ["ok"], vision=shown.vision)
    assert sample.error is None and len(sample.trajectory.rows) == 4
    assert [len(each.images) for each in requests] == [1] * 4 and len({each.images for each in requests}) == 3


def test_a_picture_counts_toward_the_response_length(shown):
    (sample,), _ = play(shown.tokenizer, Screen, ["a"], "data.max_response_length=28", vision=shown.vision)
    assert sample.trajectory.limit == "length" and len(sample.trajectory.turns) == 1


def test_a_broken_picture_fails_its_episode_and_video_or_a_blind_model_stops_the_run(shown):
    def showing(part):
        class Shows(Environment):
            def step(self, action):
                return Step({"role": "user", "content": [part]})

        return Shows

    (sample,), _ = play(shown.tokenizer, showing({"type": "image", "image": b"junk"}), ["a"], vision=shown.vision)
    assert "In an observation, cannot use the image" in sample.error and sample.is_dropped
    with pytest.raises(Exception, match="frames as images"):
        play(shown.tokenizer, showing({"type": "video"}), ["a"], vision=shown.vision)
    with pytest.raises(ConfigError, match="frames as images"):
        ToolResponse(video=["a.mp4"])
    with pytest.raises(ConfigError, match=r"model\.vision=true"):
        play(shown.tokenizer, Screen, ["a"])


def test_the_report_numbers_the_pictures_and_stays_within_its_bounds(shown):
    class Film(Environment):
        def step(self, action):
            frames = [{"type": "image", "image": noise(seed, 200, 200)} for seed in range(40)]
            return Step({"role": "user", "content": frames}, 1, action == "end")

    samples, _ = play(shown.tokenizer, Film, ["go", "end"], vision=shown.vision)
    groups = excerpts([Group(str(number), samples) for number in range(8)], shown.tokenizer, trains=True)
    assert (len(groups[0]["images"]), groups[0]["more_images"]) == (4, 36)
    assert "<|vision_start|>[image 2]<|vision_end|>" in groups[0]["episodes"][0]["parts"][1]["text"]
    assert len(json.dumps(groups)) < MAX_LINE_BYTES / 2
