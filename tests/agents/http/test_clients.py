"""The real SDKs and agent frameworks, streamed and not."""

import pytest

from hpo.agents import Agent
from tests.support.clients import CLIENTS, talk
from tests.support.endpoint import assert_trained_where_sampled, played
from tests.support.episodes import AGENT, register, trained_text
from tests.support.runs import ROLLOUT, question_rows, write_jsonl
from tests.support.templates import FAMILIES, as_ids, tokenizer_of

pytestmark = pytest.mark.xdist_group("sdks")  # They take seconds to import.


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "smollm2"])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_with_reasoning_is_one_row(client, is_streamed, name):
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    script = as_ids(name, family.call, family.call, family.answer)
    result = played(lambda episode: talk(client, episode, ["Q?"], is_streamed), script, tokenizer=tokenizer)
    assert result.value == (["12"], ["3 * 4"] * 2)
    assert trained_text(tokenizer, result.sample) == [family.call * 2 + family.answer]
    assert_trained_where_sampled(result)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_through_a_client_that_drops_reasoning(name):
    family = FAMILIES[name]
    script = as_ids(name, family.call, family.answer)
    result = played(lambda episode: talk("langgraph", episode, ["Q?"], False), script, tokenizer=tokenizer_of(name))
    assert result.value == (["12"], ["3 * 4"]) and len(result.sample.trajectory.rows) == family.rows


def test_engine_and_trainer_agree_for_each_client_and_a_two_turn_chat_is_one_row(job):
    class Outside(Agent):
        async def run(self, episode):
            client, is_streamed = cases[episode.prompt.fields["extra_info"]["index"]]
            outcome = await talk(client, episode, ["Q?", "Sure?"], is_streamed)
            shapes.append((client, is_streamed, len(episode.trajectory.turns), len(episode.trajectory.rows)))
            episode.reward(len(set("".join(outcome.answers))))

    cases, shapes = [(client, is_streamed) for client in CLIENTS for is_streamed in (False, True)], []
    write_jsonl(job.data, question_rows(len(cases)))
    sizes = [f"data.train_batch_size={len(cases)}", "data.max_prompt_length=600", "data.max_response_length=64"]
    settings = [f"{ROLLOUT}.n=2", f"{ROLLOUT}.temperature=0.7", f"{AGENT}.max_turn_tokens=8"]
    for step in job.run(register(Outside), *sizes, *settings):
        assert step["rollout/logprob_diff_max"] < 1e-4 and step["actor/grad_norm"] > 0
    assert sorted(shapes) == sorted([(*case, 2, 1) for case in cases] * 4)
