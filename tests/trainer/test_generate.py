"""`hpo generate`, and SFT on what it writes."""

import datetime
import re

import pytest

from hpo import cli
from hpo.config.generation_dialect import GenerationDialect
from hpo.config.generation_schema import GenerationConfig
from hpo.config.loading import load_config
from hpo.data.readers import read_records
from hpo.data.tables import write_table
from hpo.errors import ConfigError, RewardError
from hpo.trainer.running import run_job
from tests.support import tiny
from tests.support.runs import MODEL, ROLLOUT, question_rows, quick_config, read_jsonl, write_jsonl
from tests.support.sft import SFTJob, dataset_of, exchanges, samples_of
from tests.support.vision import image_settings

# With these, about half of a random model's samples end by themselves.
ENDS_SOON = f"{ROLLOUT}.stop_token_ids={list(range(0, 256, 12))}"


def generate(job, *overrides, name="out.parquet"):
    settings = job.arguments(f"data.output_path={job.folder / name}", ENDS_SOON, *overrides)
    run_job(quick_config(settings, GenerationConfig), GenerationDialect())
    return [record.fields for record in read_records(str(job.folder / name))]


def test_rejection_sampling_is_two_commands(job, model_folder, tokenizer, capsys):
    cli.main(["generate", *job.arguments(f"+data.output_path={job.folder / 'out.parquet'}", ENDS_SOON)])
    assert re.search("total_training_steps=2.*: nothing is trained", capsys.readouterr().out)
    assert not (job.folder / "run").exists()
    rows, good = [record.fields for record in read_records(str(job.folder / "out.parquet"))], []
    for row, given in zip(rows, question_rows(6), strict=True):
        assert row.keys() - given.keys() == {"responses", "scores", "finished"} and row | given == row
        for text, score, is_finished in zip(row["responses"], row["scores"], row["finished"], strict=True):
            visible = tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)
            assert score == sum("a" <= letter <= "z" for letter in visible) / 8
            good += [text] * (is_finished and score > 0)
    assert 0 < len(good) < 24 and rows == generate(job, "data.train_batch_size=4", name="out.jsonl")
    sft = SFTJob(job.folder, model_folder())
    (step,) = sft.run(
        f"data.train_files={job.folder}/out.parquet",
        "data.min_score=0.1",
        "data.train_batch_size=256",
        "trainer.total_epochs=1",
    )
    assert step["response_length/mean"] * len(good) == pytest.approx(
        sum(len(tokenizer.encode(each)) + 1 for each in good)
    )


def test_rows_that_nothing_can_score_get_samples_alone_and_an_earlier_file_is_kept(job, capsys):
    data = write_jsonl(job.folder / "plain.jsonl", [{"prompt": "Q" * 99}, {"prompt": "Q", "scores": 3, "id": 7}])
    (job.folder / "out.jsonl").write_text("earlier")
    settings = [f"data.train_files={data}", "custom_reward_function.path=null", "data.filter_overlong_prompts=true"]
    (row,) = generate(job, *settings, name="out.jsonl")
    assert row.keys() == {"prompt", "id", "responses", "finished"} and (row["prompt"], len(row["responses"])) == (
        "Q",
        4,
    )
    assert "They are not scored" in capsys.readouterr().out
    assert (job.folder / "out.jsonl.earlier").read_text() == "earlier"


def test_a_failed_reward_is_no_score_and_a_stop_keeps_the_rows_that_were_done(job):
    code = "def compute_score(ground_truth, **_):\n    return 1 / (int(ground_truth) != 5)"
    reward = f"custom_reward_function.path={job.write('failing.py', code)}"
    rows = generate(job, reward, "data.train_batch_size=5")
    assert [row["scores"] for row in rows[4:]] == [[1] * 4, [None] * 4]
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        generate(job, reward, name="stopped.jsonl")
    assert len(read_jsonl(job.folder / "stopped.unfinished.jsonl")) == 4


def test_a_checkpoint_is_sampled_only_if_it_is_named(job):
    before = generate(job)
    job.run("trainer.save_freq=2", "actor_rollout_ref.actor.optim.lr=0.1")
    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={job.folder}/run/global_step_2"]
    assert generate(job) == before != generate(job, *named) == generate(job, f"{MODEL}.path={job.folder}/run/final")


def test_an_episode_of_several_turns_is_written_as_a_chat(job, tokenizer):
    code = """
        from hpo.agents import Environment

        class Twice(Environment):
            turns = 0

            def step(self, action):
                self.turns += 1
                return "Again.", 0.5, self.turns == 2
    """
    settings = [f"{ROLLOUT}.agent.path={job.write('twice.py', code)}", "data.max_response_length=200"]
    rows = generate(job, *settings, "data.train_max_samples=1")
    assert rows[0]["scores"] == [1] * 4 and all(rows[0]["finished"])
    for sample, chat in zip(
        samples_of(dataset_of(job.folder / "out.parquet", tokenizer)), rows[0]["chats"], strict=True
    ):
        assert [reply for _, reply in exchanges(sample, tokenizer)] == [
            f"{chat[n]['content']}<|im_end|>" for n in (1, 3)
        ]
        assert chat[2]["content"] == "Again."


@pytest.mark.parametrize(("chats", "want"), [(1, ["system", "user", "assistant"]), (2, [])])
def test_an_agents_own_context_is_written_unless_it_is_more_than_one_chat(job, chats, want):
    code = f"""
        from hpo.agents import Agent, Chat

        class Own(Agent):
            async def run(self, episode):
                for _ in range({chats}):
                    await Chat(episode, [{{"role": "system", "content": "Hi"}}, *episode.prompt.messages]).reply("So: ")
    """
    settings = [f"{ROLLOUT}.agent.path={job.write('own.py', code)}", "data.max_response_length=200", f"{ROLLOUT}.n=1"]
    ((chat,),) = (row["chats"] for row in generate(job, *settings, "data.train_max_samples=1"))
    assert [message["role"] for message in chat] == want and all(
        each["content"].startswith("So: ") for each in chat[2:]
    )


def test_images_travel_in_the_file(job, vision_folder):
    settings = [*image_settings(job, vision_folder()), "data.train_max_samples=3", f"{ROLLOUT}.n=1"]
    stop_at_once = f"{ROLLOUT}.stop_token_ids={list(range(tiny.VOCABULARY + 20))}"
    rows = generate(job, *settings, stop_at_once, name="elsewhere/out.parquet")
    assert [len(row["images"]) for row in rows] == [2, 1, 0]
    data = f"data.train_files={job.folder}/elsewhere/out.parquet"
    (step,) = SFTJob(job.folder, vision_folder()).run(data, "trainer.total_epochs=1")
    assert step["prompt_length/max"] > step["prompt_length/min"] + 8


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
def test_columns_of_any_shape_are_read_back(tmp_path, name):
    rows = [{"mixed": "007", "empty": {}, "huge": 2**70, "text": "\ud800"}, {"mixed": [1], "empty": {}, "text": "a"}]
    rows = [row | {"truth": {"value": value}} for row, value in zip(rows, (1, 2.5), strict=True)]
    write_table(tmp_path / name, [*rows, {"day": datetime.date(2020, 1, 2)}])
    *read, last = (record.fields for record in read_records(str(tmp_path / name)))
    assert read == rows and repr(read[0]["truth"]["value"]) == "1" and str(last["day"]) == "2020-01-02"


def test_the_output_and_the_temperature_are_checked_before_any_work(job):
    for name, message in {"train.jsonl": "is one of data.train_files", "out.csv": "ends in .parquet or .jsonl"}.items():
        with pytest.raises(ConfigError, match=message):
            generate(job, name=name)
    greedy, dialect = ["data.output_path=a.jsonl", f"{ROLLOUT}.temperature=0"], GenerationDialect()
    assert load_config(greedy, dialect=dialect).actor_rollout_ref.rollout.top_k == 1
    with pytest.raises(ConfigError, match="n=1"):
        load_config([*greedy, f"{ROLLOUT}.n=2"], dialect=dialect)
    with pytest.raises(ConfigError, match="hpo generate"):
        load_config(greedy[:1])
