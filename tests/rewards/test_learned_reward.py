import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

from hpo.data.dataset import Prompt
from hpo.errors import ConfigError, RewardError
from hpo.plan.layout import resolve_layout
from hpo.plan.passes import resolve_passes
from hpo.rewards.learned_reward import LearnedReward, RewardInputs
from hpo.single_controller import InlineWorkerGroup
from hpo.workers.reward_model import RewardModelWorker
from hpo.workers.role import Role
from tests.support import scripted, tiny
from tests.support.runs import quick_config, read_jsonl
from tests.support.steps import GAE, Step

QUESTION = [{"role": "user", "content": "What comes after a, in the alphabet? a"}]
ANSWERS = ["b", "banana", "", "b"]
OTHER_TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}<|im_end|>"


@pytest.fixture
def score(tokenizer):
    def run(folder, *overrides):
        config = quick_config(
            ["trainer.device=cpu", "reward_model.enable=true", f"reward_model.model.path={folder}", *overrides]
        )
        layout, inputs = resolve_layout(config), RewardInputs(config.reward_model, tokenizer)
        workers = InlineWorkerGroup(RewardModelWorker, config, layout, inputs.marks_response)
        samples = [scripted.sample("a", [([1, 2, 3], [*tokenizer.encode(answer), tiny.END])]) for answer in ANSWERS]
        for sample in samples:
            sample.prompt = Prompt(sample.prompt.token_ids, {}, "row 1", QUESTION)
        scores = LearnedReward(inputs, Role(workers, 8), resolve_passes(config, layout).reward_model).score(samples)
        return [scores.get(sample, sample.error) for sample in samples], workers.worker.module.tokens_computed

    return run


def plain_scores(folder, inputs, loader=AutoModelForSequenceClassification):
    model = loader.from_pretrained(folder, attn_implementation="eager").eval()
    scores = [model(**{k: torch.tensor([v]) for k, v in each.items()}).logits.flatten()[-1].item() for each in inputs]
    return pytest.approx(scores, abs=2e-5)


def chats(tokenizer):
    conversations = ([*QUESTION, {"role": "assistant", "content": answer}] for answer in ANSWERS)
    return [{"input_ids": tokenizer.apply_chat_template(each)["input_ids"]} for each in conversations]


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_moe", "gemma2", "dynamic_rope"])
def test_a_model_with_another_tokenizer_scores_as_in_transformers(score, tmp_path, name):
    own = tiny.make_tokenizer(OTHER_TEMPLATE, reverse=True)
    scores, _ = score(tiny.save_reward_model(name, own, tmp_path))
    assert scores == plain_scores(tmp_path, chats(own)) and len(set(np.round(scores, 4))) == 3


def test_a_groups_common_start_is_computed_once(score, tokenizer, tmp_path):
    folder = tiny.save_reward_model("llama", tokenizer, tmp_path)
    (shared, few), (separate, many) = score(folder), score(folder, "reward_model.model.share_prefix=false")
    assert shared == pytest.approx(separate, abs=2e-5) and few < 0.35 * many


def test_a_token_classifier_is_read_at_the_last_token(score, tmp_path):
    own = tiny.make_tokenizer(OTHER_TEMPLATE)
    scores, _ = score(tiny.save_reward_model("qwen3", own, tmp_path, AutoModelForTokenClassification))
    assert scores == plain_scores(tmp_path, chats(own), AutoModelForTokenClassification)


def test_an_encoder_gets_prompt_and_response_as_a_pair(score, tmp_path):
    folder = tiny.save_encoder_reward_model(tmp_path)
    pairs = AutoTokenizer.from_pretrained(folder)([(QUESTION[0]["content"], answer) for answer in ANSWERS])
    assert 1 in pairs["token_type_ids"][0]
    assert score(folder)[0] == plain_scores(folder, [{k: v[row] for k, v in pairs.items()} for row in range(4)])


def test_without_an_input_tokenizer_it_reads_the_actors_ids(score, tokenizer, tmp_path):
    setting = "reward_model.model.input_tokenizer=null"
    scores, _ = score(tiny.save_reward_model("llama", tokenizer, tmp_path), setting)
    assert scores == plain_scores(tmp_path, [{"input_ids": [1, 2, 3, *tokenizer.encode(a), tiny.END]} for a in ANSWERS])
    with pytest.raises(ConfigError, match="vocabularies differ"):
        score(tiny.save_reward_model("llama", tiny.make_tokenizer(reverse=True), tmp_path), setting)


def test_a_text_that_is_too_long_fails_unless_it_may_be_cut(score, tokenizer, tmp_path):
    folder, inputs = tiny.save_reward_model("llama", tokenizer, tmp_path), chats(tokenizer)
    limit = f"reward_model.model.override_config={{max_position_embeddings: {len(inputs[0]['input_ids'])}}}"
    assert ["reward_model.max_length" in str(each) for each in score(folder, limit)[0]] == [False, True, False, False]
    cut = [{"input_ids": each["input_ids"][:1] + each["input_ids"][-19:]} for each in inputs]
    assert score(folder, limit, "reward_model.max_length=20")[0] == plain_scores(folder, cut)


def test_a_language_model_is_not_taken_for_a_reward_model(score, model_folder):
    with pytest.raises(ConfigError, match="classifier with one label"):
        score(model_folder())


def test_a_run_trains_on_the_models_scores_and_validates_by_rule(job, tokenizer):
    folder = tiny.save_reward_model("qwen3", tokenizer, job.folder / "reward_model")
    settings = ["reward_model.enable=true", f"reward_model.model.path={folder}", f"data.val_files={job.data}"]
    by_rule = job.run(f"data.val_files={job.data}", name="rule")[0]["val-core/toy/reward/mean@1"]
    assert job.run(*settings, f"trainer.rollout_data_dir={job.folder}")[0]["val-core/toy/reward/mean@1"] == by_rule
    assert len({sample["score"] % 0.125 for sample in read_jsonl(job.folder / "1.jsonl")}) == 8
    no_rule = job.run(*settings, "custom_reward_function.path=null", name="model")
    assert no_rule[0]["val-core/toy/reward/mean@1"] not in (0, by_rule)
    with pytest.raises(RewardError, match="takes 9 tokens"):
        job.run(*settings, "reward_model.model.override_config={max_position_embeddings: 9}", name="short")


def test_a_critic_that_starts_from_a_reward_model_keeps_its_head(model_folder, tokenizer, tmp_path):
    folder = tiny.save_reward_model("llama", tokenizer, tmp_path)
    step = Step(model_folder(), GAE, f"critic.model.path={folder}", groups=[])
    critic = type(step.critic)(step.config, step.layout).module
    assert critic.value_head.weight.equal(AutoModelForSequenceClassification.from_pretrained(folder).score.weight)
