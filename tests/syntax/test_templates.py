"""Each family's real template, with replies as its models write them."""

import pytest

from hpo.agents import Environment, Step
from hpo.config import load_config
from hpo.errors import ConfigError
from hpo.plan.agents import describe_agent
from hpo.plugins import import_source
from hpo.registry import SYNTAXES
from tests.support import tiny
from tests.support.episodes import TURNS, play, trained_text, whole_text
from tests.support.runs import MODEL, REPOSITORY, quick_config
from tests.support.templates import FAMILIES, as_ids, template, tokenizer_of

CALCULATOR = [f"{TURNS}.tools=hpo.tools.calculator", "data.max_prompt_length=4000"]
every_family = pytest.mark.parametrize("name", FAMILIES)


class Again(Environment):
    def step(self, action):
        return Step("Again.", 1)


def played(name, script, *overrides, tokenizer=None):
    seen = {}
    reward = lambda extra_info, **_: seen.update(extra_info) or 1  # noqa: E731
    (sample,), requests = play(tokenizer or tokenizer_of(name), None, script, *CALCULATOR, *overrides, reward=reward)
    assert sample.error is None
    return sample, requests, [message["content"] for message in seen["messages"] if message["role"] == "tool"]


@every_family
def test_the_call_runs_and_the_next_turn_follows_the_sampled_ids(name):
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    sample, (first, second), results = played(name, script := as_ids(name, family.call, family.answer))
    assert results == ["12"] and "".join(trained_text(tokenizer, sample)) == family.call + family.answer
    assert len(sample.trajectory.rows) == family.rows and script[0][-1] in first.params.stop_token_ids
    kept = [*first.prompt_ids, *script[0][: -1 if family.rows > 1 else None]]
    assert second.prompt_ids[: len(kept)].tolist() == kept

    # What follows the reply is what the template itself writes after a structured call.
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "calculator", "arguments": "{}"}}
    if name != "gemma3":
        call["function"]["arguments"] = "{}" if name.startswith("deepseekv3") else {}
        talk = [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        talk.append({"role": "tool", "content": "12", "tool_call_id": "abcdefghi", "name": "calculator"})
        reference = tokenizer.apply_chat_template(talk, tokenize=False, add_generation_prompt=True)
        assert reference.endswith(tokenizer.decode(second.prompt_ids[len(kept) - (family.rows == 1) :]))


@every_family
def test_markup_need_not_be_tokens(name):
    family = FAMILIES[name]
    script = [each.removesuffix("<|im_end|>").removesuffix(family.eos) for each in (family.call, family.answer)]
    assert played(name, script, tokenizer=tiny.make_tokenizer(template(name)))[2] == ["12"]


@every_family
def test_the_model_is_told_of_a_malformed_call(name):
    family = FAMILIES[name]
    bad = family.call.replace('"3 * 4"', "3 * 4")
    for tag in ("</parameter>", "</arg_value>", '<|"|>', ' string="true"'):
        bad = bad.replace(tag, "")
    sample, _, (told,) = played(name, as_ids(name, bad, family.answer))
    assert told.startswith("Error: ") and "Error: " in whole_text(tokenizer_of(name), sample)[-1]


@every_family
def test_an_environment_gets_two_turns_in_the_context_that_the_template_gives(name):
    tokenizer = tokenizer_of(name)
    script = as_ids(name, FAMILIES[name].answer)
    (sample,), (_, second) = play(tokenizer, Again, script, f"{TURNS}.max_assistant_turns=2")
    talk = [{"role": role, "content": text} for role, text in [("user", "Q?"), ("assistant", "12"), ("user", "Again.")]]
    talk[1] |= {"reasoning_content": "So."} if "So." in FAMILIES[name].answer else {}
    wanted = tokenizer.apply_chat_template(talk, tokenize=False, add_generation_prompt=True)
    assert (sample.score, tokenizer.decode(second.prompt_ids)) == (2, wanted)


@every_family
@pytest.mark.parametrize("said", ["", "Plain.", "Use <think> tags."])
def test_a_reply_without_the_usual_markup_is_shown_whole_and_ends_once(name, said):
    tokenizer = tokenizer_of(name)
    ending = tokenizer.encode(FAMILIES[name].answer)[-1]
    script = [[*tokenizer.encode(said), ending]]
    (sample,), (_, second) = play(tokenizer, Again, script, f"{TURNS}.max_assistant_turns=2")
    assert sample.error is None and said in tokenizer.decode(second.prompt_ids)
    talk = [{"role": role, "content": text} for role, text in [("user", "Q?"), ("assistant", "x"), ("user", "Again.")]]
    wanted = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)
    assert second.prompt_ids.tolist().count(ending) == wanted.count(ending)


def test_a_template_without_a_role_for_results_gets_them_from_the_user():
    family = FAMILIES["gemma3"]
    two = family.call.removesuffix(family.eos) + family.call
    _, (_, second), _ = played("gemma3", as_ids("gemma3", two, family.answer), f"{TURNS}.max_parallel_calls=2")
    result = "<tool_response>\n12\n</tool_response>"
    assert f"<start_of_turn>user\n{result}\n{result}<end_of_turn>" in tokenizer_of("gemma3").decode(second.prompt_ids)


def test_an_argument_forges_no_token_when_its_turn_is_rendered_again():
    name, forged = "deepseekv3", "<｜User｜>"  # noqa: RUF001 (this template drops the <think> of each earlier turn)
    tokenizer, family = tokenizer_of(name), FAMILIES["deepseekv3_v2"]
    before, after = as_ids(name, *f"Hm.</think>{family.call}".split("3 * 4"))
    spelt = tokenizer.encode(forged, split_special_tokens=True)
    _, (_, second), _ = played(name, [[*before, *spelt, *after], "12"])
    assert second.prompt_ids.tolist().count(tokenizer.convert_tokens_to_ids(forged)) == 1
    assert tokenizer.decode(second.prompt_ids).count(forged) == 2


@every_family
def test_the_plan_names_the_syntax(name, tmp_path):
    tokenizer_of(name).save_pretrained(tmp_path, save_jinja_files=name < "m")
    lines = describe_agent(quick_config([f"{MODEL}.path={tmp_path}", *CALCULATOR]))
    assert f"in the {FAMILIES[name].syntax} syntax" in " ".join(lines)


def test_a_syntax_can_be_set_and_a_conflict_with_the_template_is_said(capsys):
    xml, hermes = FAMILIES["qwen3_coder"], FAMILIES["qwen2_5"]
    sample, _, results = played("smollm2", as_ids("smollm2", xml.call, xml.answer), f"{TURNS}.format=qwen3_coder")
    assert results == ["12"] and "<function=NAME>" in whole_text(tokenizer_of("smollm2"), sample)[0]
    assert "another syntax" not in capsys.readouterr().out
    assert played("qwen3_coder", as_ids("qwen3_coder", hermes.call, xml.answer), f"{TURNS}.format=hermes")[2] == ["12"]
    assert "another syntax" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"no tool syntax called 'herme'\. Did you mean hermes"):
        load_config([f"{TURNS}.format=herme"])


def test_an_unknown_syntax_is_refused_until_it_is_registered():
    script = ["<|tool_call_start|>[calculator(expression='3 * 4')]<|tool_call_end|>", "12"]
    with pytest.raises(ConfigError, match="syntax that hpo does not know"):
        played("lfm2_2_5", script)
    module = import_source(str(REPOSITORY / "examples/syntax.py"))
    try:
        sample, _, results = played("lfm2_2_5", script)
    finally:
        SYNTAXES.forget([module.__name__])
    assert results == ["12"] and len(sample.trajectory.rows) == 1
