"""Whole jobs of 4 prompts x 3 samples compute hardly more tokens than their batch has distinct prefixes."""

import pytest

from hpo.agents import Environment, Step
from hpo.workers.role import Role
from tests.support import tiny
from tests.support.runs import ACTOR, MODEL, ROLLOUT, question_rows, write_jsonl
from tests.support.trees import distinct_prefixes

DROPS_REPLIES = tiny.CHATML.replace("{{ m.content }}", "{{ '' if m.role == 'assistant' else m.content }}")


class Counts(Environment):
    def step(self, action):
        return Step(f"Your reply had {len(action)} characters. Please try again.", len(action) % 2)


@pytest.fixture
def overhead(job, monkeypatch):
    """The tokens that the update computed, and those of separate rows, each over the distinct prefixes."""

    def run(system, *settings):
        rows = [row | {"prompt": [{"role": "system", "content": system}, *row["prompt"]]} for row in question_rows(4)]
        write_jsonl(job.data, rows)
        batches, train = [], Role.train
        monkeypatch.setattr(
            Role, "train", lambda self, batch, *rest: batches.append(batch) or train(self, batch, *rest)
        )
        shape = ["data.train_batch_size=4", f"{ROLLOUT}.n=3", "data.max_prompt_length=2000"]
        (step,) = job.run(*shape, f"{ACTOR}.entropy_coeff=0.01", "trainer.total_training_steps=1", *settings)
        assert step["rollout/logprob_diff_max"] < 1e-4
        least, computed = (
            distinct_prefixes(batches[0].prompt_ids, batches[0].response_ids),
            step["perf/tokens_computed"],
        )
        return computed / least, (computed + step["perf/tokens_saved"]) / least

    return run


def test_a_system_prompt_of_300_words(overhead):
    computed, separately = overhead("so " * 300)
    assert 1 <= computed <= 1.02 and separately > 8


def test_six_turns_under_a_template_that_drops_earlier_replies(overhead, tmp_path):
    folder = tiny.save_model("llama", tiny.make_tokenizer(DROPS_REPLIES), tmp_path / "model")
    agent = [f"{ROLLOUT}.agent.path={__name__}", f"{ROLLOUT}.agent.name=Counts"]
    agent += [f"{ROLLOUT}.multi_turn.max_assistant_turns=6"]
    agent += [f"{ROLLOUT}.agent.max_turn_tokens=8", "data.max_response_length=800"]
    computed, separately = overhead("Be brief.", f"{MODEL}.path={folder}", *agent)
    assert 1 <= computed <= 1.02 and separately > 3


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "gpt_oss", "gemma2", "glm4_moe", "deepseek_v3"])
def test_one_turn_on_a_family_with_more_than_plain_attention(overhead, model_folder, name):
    computed, separately = overhead("Be brief.", f"{MODEL}.path={model_folder(name)}")
    assert 1 <= computed <= 1.02 and separately > 3
