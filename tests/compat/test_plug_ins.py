"""Plug-ins in the forms that verl's users write, in whole runs."""

import json

import pytest

from hpo import cli
from hpo.config import load_config
from hpo.config.schema import DataConfig, SamplerConfig
from hpo.data.custom_sampler import CustomSampler
from hpo.data.readers import Record
from hpo.errors import ConfigError, DataError, RewardError
from hpo.trainer.main_ppo import run_ppo
from tests.support.runs import ACTOR, read_jsonl

ONE_STEP = "trainer.total_training_steps=1"
PER_SAMPLE = """
    import asyncio
    from hpo.experimental.reward_loop.reward_manager.base import RewardManagerBase

    class Mine(RewardManagerBase):
        async def run_single(self, data):
            item, settings = data[0], self.config.reward.reward_kwargs
            assert item.non_tensor_batch["__num_turns__"] == 2
            index = item.non_tensor_batch["extra_info"]["index"]
            if index == settings.get("hangs_at"):
                await asyncio.sleep(60)
            text = self.tokenizer.decode(item.batch["responses"])
            score = await self.loop.run_in_executor(None, self.compute_score, "toy", text, None, None)
            return {"reward_score": score + settings.bonus, "reward_extra_info": {"plain": score}}
"""
PARTS = """
    import json, pathlib
    import hpo.utils.torch_functional as verl_F
    from hpo.trainer.ppo.core_algos import LossTraits, agg_loss, register_adv_est, register_policy_loss

    @register_adv_est("scaled")
    def scaled(token_level_rewards, response_mask, reward_extras, non_tensor_batch, config, values=None, scale=1.0):
        seen = {"parity": reward_extras["parity"].tolist(), "critic": values is not None, "shift": config.get("shift")}
        seen["index"] = [info["index"] for info in non_tensor_batch["extra_info"]]
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
        return scale * response_mask.float(), response_mask.float()

    @register_adv_est("bare")
    def bare(response_mask):
        return response_mask.float(), response_mask.float()

    @register_policy_loss("weighted", LossTraits(numbers=("index", "parity")))
    def weighted(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, index, parity, weight=1):
        metrics = {"mine/weight": weight + config.policy_loss.offset, "mine/wrong": float((index % 2 != parity).sum())}
        return weight * verl_F.masked_mean(-advantages * log_prob, response_mask), metrics
"""
PARITY = "def compute_score(extra_info, **_):\n    return {'score': 1, 'parity': extra_info['index'] % 2}"
CURRICULUM = """
    import random
    from hpo.experimental.dataset.sampler import AbstractCurriculumSampler

    class Climb(AbstractCurriculumSampler):
        row = 0

        def __iter__(self):
            while True:
                yield self.row

        def update(self, batch):
            scores, rows = batch.batch["token_level_scores"].sum(-1), batch.non_tensor_batch["row"]
            assert scores.tolist() == [1] * 8 and (batch.non_tensor_batch["parity"] == rows % 2).all()
            self.row = int(rows.max()) + self.data_config.stride

        def state_dict(self):
            return {"row": self.row}

        def load_state_dict(self, state):
            self.row = state["row"]

    class Lazy(AbstractCurriculumSampler):
        def __iter__(self):
            while True:
                yield random.randrange(6)

        update = load_state_dict = lambda *_, **__: None
        state_dict = dict

    class ByNumber(Lazy):
        def state_dict(self):
            return {3: 0.5}

    class Shuffled:
        def __init__(self, data_source, data_config):
            self.draw = random.Random(0)

        def __iter__(self):
            return iter(self.draw.sample(range(6), 6))
"""
DATASETS = """
    import torch
    from hpo.utils.dataset import RLHFDataset

    class Prefixed(RLHFDataset):
        def _read_files_and_tokenize(self):
            super()._read_files_and_tokenize()
            self.dataframe = self.dataframe.select([5, 4])

        def __getitem__(self, item):
            row = super().__getitem__(item)
            row["raw_prompt"][0]["content"] = self.config.prefix + row["raw_prompt"][0]["content"]
            return row | {"dummy_tensor": torch.zeros(1)}

    class Fickle(list):
        readings = 0

        def __init__(self, data_files):
            self.append({"prompt": f"Reading {Fickle.readings}"})
            Fickle.readings += 1

    class OnlyIds:
        def __init__(self, data_files, tokenizer):
            self.items = [{"input_ids": tokenizer.encode("Hi")}]

        def __len__(self):
            return 1

        def __getitem__(self, item):
            return self.items[item]
"""


def run(job, *overrides, name="run"):
    run_ppo(load_config(job.arguments(*overrides, name=name)))
    return job.metrics(name)


def truths(folder, step):
    return [int(sample["gts"]) for sample in read_jsonl(folder / f"{step}.jsonl")][::4]


def test_a_manager_with_run_single_is_loaded_from_its_file_and_its_hang_is_a_failure(job):
    manager = f"source=importlib name=Mine module.path={job.write('manager.py', PER_SAMPLE)}"
    settings = [*(f"reward.reward_manager.{each}" for each in manager.split()), "+reward.reward_kwargs.bonus=10"]
    settings += ["+reward.reward_kwargs.hangs_at=1", "reward_model.timeout=3", "reward_model.max_error_rate=0.5"]
    (row,) = run(job, *settings, "data.shuffle=false", ONE_STEP)
    assert row["critic/score/mean"] == pytest.approx(10 + row["reward/plain/mean"]) and row["reward/plain/max"] > 0
    assert row["reward/error_rate"] == 0.5


@pytest.fixture
def parts(job, monkeypatch):
    from hpo.registry import ADVANTAGE_ESTIMATORS, POLICY_LOSSES

    for registry in (ADVANTAGE_ESTIMATORS, POLICY_LOSSES):
        for table in ("parts", "_origins", "_traits"):
            monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    files = f"plugins=[{job.write('parts.py', PARTS)}]", f"custom_reward_function.path={job.write('r.py', PARITY)}"
    return [*files, "algorithm.adv_estimator=scaled", "data.shuffle=false", ONE_STEP]


def test_an_estimator_and_a_loss_get_their_parameters_the_extras_the_columns_and_a_critic(job, parts, capsys):
    loss = [f"{ACTOR}.policy_loss.{each}" for each in ("loss_mode=weighted", "kwargs.weight=2", "offset=5")]
    own = ["algorithm.adv_kwargs.scale=3", "+algorithm.shift=0.5", "algorithm.adv_kwargs.scael=1"]
    (row,) = run(job, *parts, *loss, *own, "critic.enable=true")
    halves = [0] * 4 + [1] * 4
    seen = {"parity": halves, "index": halves, "critic": True, "shift": 0.5}
    assert json.loads((job.folder / "seen.json").read_text()) == seen and row["critic/grad_norm"] > 0
    assert (row["critic/advantages/mean"], row["mine/weight"], row["mine/wrong"]) == pytest.approx((3, 7, 0))
    printed = capsys.readouterr()
    assert "scale=3" in printed.out and "scael is not a parameter of scaled, and its file never" in printed.err


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ("algorithm.adv_estimator=bare algorithm.adv_kwargs.scale=2", ConfigError, "scale is not a parameter of bare"),
        ("algorithm.adv_estimator=bare critic.enable=true", ConfigError, "bare takes no `values`"),
        (f"{ACTOR}.policy_loss.loss_mode=weighted custom_reward_function.path=REWARD", RewardError, "asks for parity"),
    ],
)
def test_a_part_that_cannot_have_what_was_asked_for_is_refused(job, parts, settings, error, message):
    with pytest.raises(error, match=message):
        run(job, *parts, *settings.replace("REWARD", str(job.folder / "reward.py")).split())


def test_a_curriculum_chooses_the_prompts_and_a_resume_goes_on_exactly(job):
    settings = [f"data.sampler.class_path={job.write('samplers.py', CURRICULUM)}", "data.sampler.class_name=Climb"]
    settings += [f"custom_reward_function.path={job.write('r.py', PARITY)}", "+data.stride=2", "trainer.save_freq=1"]
    for steps in (1, 3):
        run(job, *settings, f"trainer.rollout_data_dir={job.folder}", f"trainer.total_training_steps={steps}")
    assert [truths(job.folder, step) for step in (1, 2, 3)] == [[0, 0], [2, 2], [4, 4]]


@pytest.mark.parametrize("name", ["Lazy", "Shuffled"])
def test_a_random_sampler_goes_on_with_the_same_rows_from_any_place(job, name):
    def sampler(name=name):
        config = DataConfig(train_batch_size=2, sampler=SamplerConfig(str(job.write("s.py", CURRICULUM)), name))
        return CustomSampler([Record("", {})] * 6, config, epochs=3, seed=0)

    unbroken = sampler()
    states, draws = zip(*((unbroken.state_dict(), unbroken.draw()) for _ in range(18)), strict=True)
    assert len({draw.row for draw in draws}) > 3
    for place in (1, 6, 8):
        (resumed := sampler()).load_state_dict(json.loads(json.dumps(states[place])))
        assert tuple(resumed.draw() for _ in draws[place:]) == draws[place:]
    with pytest.raises(ConfigError, match="would change in JSON"):
        sampler("ByNumber")


def test_generate_reads_a_data_set_class_only_once(job):
    settings = [f"data.custom_cls.path={job.write('sets.py', DATASETS)}", "data.custom_cls.name=Fickle"]
    cli.main(["generate", *job.arguments(*settings, f"data.output_path={job.folder}/out.jsonl")])
    assert [row["prompt"] for row in read_jsonl(job.folder / "out.jsonl")] == ["Reading 0"]


def test_a_data_set_class_makes_the_rows(job):
    settings = [f"data.custom_cls.path={job.write('sets.py', DATASETS)}", "+data.prefix=So", "data.shuffle=false"]
    run(job, *settings, "data.custom_cls.name=Prefixed", f"trainer.rollout_data_dir={job.folder}", ONE_STEP)
    assert truths(job.folder, 1) == [5, 4] and "SoQuestion 5" in read_jsonl(job.folder / "1.jsonl")[0]["input"]
    with pytest.raises(DataError, match="OnlyIds, item 0 has only token ids"):
        run(job, *settings, "data.custom_cls.name=OnlyIds")


def test_the_gdpo_manager_tells_the_function_the_runs_name(job):
    file = job.write("named.py", "def compute_score(extra_info, **_):\n    return len(extra_info['experiment_name'])")
    settings = [f"custom_reward_function.path={file}", "custom_reward_function.name=compute_score"]
    metrics = job.run(*settings, "reward_model.reward_manager=gdpo", "trainer.experiment_name=qwen3")
    assert [row["critic/score/mean"] for row in metrics] == [5, 5]
