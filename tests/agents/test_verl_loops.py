"""Agent loops as they are written for verl, with the module's name changed."""

import json
import textwrap

import pytest
from hpo.experimental.agent_loop import AgentLoopBase, AgentLoopOutput

from hpo.errors import ConfigError
from tests.support.episodes import AGENT, TURNS, play, trained_text, whole_text
from tests.support.runs import question_rows, write_jsonl
from tests.support.templates import FAMILIES, as_ids, tokenizer_of

LOOPS = """
    from uuid import uuid4

    from hpo.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
    from hpo.experimental.agent_loop.tool_parser import ToolParser
    from hpo.utils.profiler import simple_timer
    from hpo.utils.rollout_trace import rollout_trace_op
    from hpo.workers.rollout.replica import TokenOutput

    class TwoTurns(AgentLoopBase):
        def __init__(self, *args, follow_up=None, **kwargs):
            super().__init__(*args, **kwargs)
            self.follow_up = follow_up
            self.tools = [tool.tool_schema for tool in getattr(kwargs.get("tools"), "tools", ())]
            self.parser = ToolParser.get_tool_parser(self.rollout_config.multi_turn.format, self.tokenizer)

        @rollout_trace_op
        async def run(self, sampling_params, **kwargs):
            messages, metrics, mask = kwargs["raw_prompt"], {}, []
            ids = await self.ct_build_initial_tokens(messages, tools=self.tools)
            for turn in range(2):
                with simple_timer("generate_sequences", metrics):
                    output: TokenOutput = await self.server_manager.generate(
                        request_id=uuid4().hex, prompt_ids=ids, sampling_params=sampling_params, image_data=None
                    )
                merged, mask, _ = await self.ct_merge_assistant_token(ids, output.token_ids, mask)
                if not turn:
                    text, calls = await self.parser.extract_tool_calls(output.token_ids, self.tools)
                    listed = [{"id": "abcdefghi", "type": "function", "function": vars(call)} for call in calls]
                    messages.append({"role": "assistant", "content": ""} | ({"tool_calls": listed} if calls else {}))
                    result = {"role": "tool", "content": "12", "tool_call_id": "abcdefghi"}
                    new = result if calls else {"role": "user", "content": self.follow_up.text}
                    merged, mask, _ = await self.ct_merge_non_assistant_msg(
                        messages, [*messages, new], merged.token_ids, mask, tools=self.tools
                    )
                ids = merged.token_ids
            cap = self.rollout_config.response_length
            return AgentLoopOutput(
                prompt_ids=ids[: -len(mask)], response_ids=ids[-len(mask) :][:cap], response_mask=mask[:cap],
                num_turns=4, metrics=metrics, extra_fields={"note": kwargs["data_source"]},
            )
"""


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "loops.py").write_text(textwrap.dedent(LOOPS))
    target = {"_target_": f"{tmp_path}/loops.py:TwoTurns"}
    entries = [{"name": name, **target, "follow_up": {"text": f"{name}?"}} for name in ("Sure", "Why")]
    (tmp_path / "loops.yaml").write_text(json.dumps(entries))
    return [f"{AGENT}.agent_loop_config_path={tmp_path}/loops.yaml", f"{AGENT}.name=Sure"]


def test_a_listed_loop_gives_one_row_and_a_rows_name_chooses_its_arguments(tokenizer, listed):
    seen = {}
    reward = lambda extra_info, **_: seen.update(extra_info) or 3  # noqa: E731
    (sample,), _ = play(tokenizer, None, ["A", "B"], *listed, reward=reward, agent_name="Why")
    turns = [("user", "Q?"), ("assistant", "A"), ("user", "Why?"), ("assistant", "B")]
    assert whole_text(tokenizer, sample) == ["\n".join(f"<|im_start|>{role}\n{text}<|im_end|>" for role, text in turns)]
    assert trained_text(tokenizer, sample) == ["A<|im_end|>B<|im_end|>"] and len(sample.prompt.messages) == 1
    assert (sample.score, seen["note"], seen["num_turns"]) == (3, "toy", 4)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5", "gemma4", "gptoss", "mistral_medium_3_5"])
def test_its_tool_turns_have_the_context_that_the_tool_agent_gives(listed, name):
    tokenizer, script = tokenizer_of(name), as_ids(name, FAMILIES[name].call, FAMILIES[name].answer)
    settings = [f"{TURNS}.tools=hpo.tools.calculator", "data.max_prompt_length=4000"]
    ours, theirs = (play(tokenizer, None, script, *settings, *more)[0][0] for more in ([], listed))
    assert whole_text(tokenizer, theirs) == whole_text(tokenizer, ours)


def loop_of(run):
    async def ask(self, ids, **more):
        return (await self.server_manager.generate("id", prompt_ids=ids, sampling_params=more)).token_ids

    return type("Loop", (AgentLoopBase,), {"run": run, "ask": ask})


def test_only_what_the_mask_marks_is_trained_and_its_own_reward_wins(tokenizer):
    async def run(self, sampling_params, raw_prompt, **row):
        prompt = await self.apply_chat_template(raw_prompt)
        _, kept = await self.ask(prompt), await self.ask(prompt, max_tokens=3)
        await self.ask(await self.apply_chat_template([{"role": "user", "content": "Judge."}]))
        observed = await self.apply_chat_template([{"role": "user", "content": "More."}], remove_system_prompt=True)
        assert tokenizer.decode(observed) == "<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"
        last = await self.ask(prompt + kept + observed)
        first = AgentLoopOutput(prompt_ids=prompt, response_ids=kept, response_mask=[0, 1, 1])
        mask = [0, 1, 1] + [0] * len(observed) + [1, 1]
        extra = {"reward_score": 0.5, "extra_fields": {"reward_extra_info": {"acc": 1}}}
        return [
            first,
            AgentLoopOutput(prompt_ids=prompt, response_ids=kept + observed + last[:2], response_mask=mask, **extra),
        ]

    (sample,), _ = play(tokenizer, loop_of(run), ["12x", "1234", "Good.", "5678"], f"{TURNS}.max_assistant_turns=2")
    assert (trained_text(tokenizer, sample), sample.score, sample.extras) == (["2356"], 0.5, {"acc": 1})


def test_a_loop_that_tokenises_its_replies_again_still_trains_the_sampled_ids(tokenizer, capsys):
    async def run(self, sampling_params, raw_prompt, **row):
        prompt = await self.apply_chat_template(raw_prompt)
        again = tokenizer.encode(tokenizer.decode(await self.ask(prompt)))
        await self.ask(prompt[:3])
        return AgentLoopOutput(prompt_ids=prompt, response_ids=again, response_mask=[1] * len(again))

    odd = [*tokenizer.encode("a"), *tokenizer.encode("b")]
    (sample,), _ = play(tokenizer, loop_of(run), [odd, "A judge."])
    assert sample.trajectory.response_ids.tolist() == odd and "not sampled as they stand" in "".join(
        capsys.readouterr()
    )


def test_a_loop_without_an_end_stops_at_the_limit(tokenizer):
    async def run(self, sampling_params, raw_prompt, **row):
        ids = await self.apply_chat_template(raw_prompt)
        while True:
            ids = [*ids, *await self.ask(ids), 7]
            await self.ask([1, 2, 3])

    (sample,), _ = play(tokenizer, loop_of(run), ["A", "A judge."], f"{TURNS}.max_assistant_turns=3")
    assert (trained_text(tokenizer, sample), sample.trajectory.limit) == (["A<|im_end|>" * 3], "turns")


def test_a_sampling_parameter_that_hpo_lacks_is_refused(tokenizer):
    async def run(self, sampling_params, **row):
        await self.ask([1], repetition_penalty=1.2)

    with pytest.raises(ConfigError, match="repetition_penalty"):
        play(tokenizer, loop_of(run), ["A"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a", "must hold a list"),
        ("- name: a", "entry 1 needs a name, and a _target_"),
        ("- {name: a, _target_: json.JSONDecoder}", "must be a subclass"),
        ("- {name: b, _target_: json.JSONDecoder}", "agent_loop_config_path has b"),
        ("- {name: a, _target_: json.loads}\n- {name: a, _target_: json.loads}", "two entries"),
    ],
)
def test_a_bad_list_is_refused(tokenizer, tmp_path, text, message):
    (tmp_path / "loops.yaml").write_text(text, encoding="utf-8-sig")
    with pytest.raises(ConfigError, match=message):
        play(tokenizer, None, ["A"], f"{AGENT}.agent_loop_config_path={tmp_path}/loops.yaml", f"{AGENT}.name=a")


def test_a_loop_trains_on_policy(job, listed):
    write_jsonl(job.data, question_rows(4))
    for step in job.run(*listed, "data.max_response_length=48", f"{AGENT}.max_turn_tokens=6"):
        assert step["rollout/logprob_diff_max"] < 1e-4 and step["episode/turns/mean"] == 2
        assert step["agent_loop/generate_sequences/mean"] > 0 and step["actor/grad_norm"] > 0
