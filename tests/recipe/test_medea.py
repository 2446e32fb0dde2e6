from types import SimpleNamespace

import numpy as np
import pytest

from hpo.errors import ConfigError, DataError
from recipe.medea import laptop_data, make_data, scoring
from recipe.medea.reward import MedeaRewardManager
from tests.support.recipes import assert_varied_rewards_reach_the_update, batch_of, fitted_model, run_script, scores_of
from tests.support.runs import ACTOR, MODEL, ROLLOUT, read_jsonl, write_jsonl

VECTORS = {"x": (1, 0), "y": (0, 1), "a": (0.8, 0.6), "b": (1, 0)}
FILLERS = [f"filler {number}" for number in range(13)]
ROW = {
    "reward_model": {"ground_truth": "not scored"},
    "extra_info": {"ground_truth": "支持", "real_comments": ["x", "y"]},
}


def response(comments, label="支持", opposing=()):
    lines = (f"【{text}】({'反对' if text in opposing else '支持'}评论{n})" for n, text in enumerate(comments, 1))
    return "\n".join([*lines, "</think>"]) + label


@pytest.fixture
def manager(tokenizer):
    def encode(texts, **_):
        made.batches.append(texts)
        return np.array([VECTORS.get(text, (0.6, 0.8)) for text in texts])

    made = MedeaRewardManager(tokenizer)
    made.batches, made.embedder.model = [], SimpleNamespace(encode=encode)
    return made


FIRST = ["a", "b", *FILLERS]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (response(FIRST), [0, 0, 0.4, 1, 2.4]),
        (response(["b", "a", *FILLERS]), [0, 0, 0.8, 1, 2.8]),
        (response(FIRST, opposing=["a"]), [0, 0, 0.9, 1, 2.9]),
        *((response(FIRST, label), [0, 0, 0.4, 0, 0.4]) for label in ("反对", "支持。", " \n")),
        (response(FIRST + FILLERS[:1] * 3), [0, -0.3, 0.4, 1, 2.25]),
        (response(["a"] * 15), [0, -1.4, 0.7, 1, 2.0]),
        (response(FIRST[:14]), [0, 0, -0.5, 1, 1.5]),
        (response([]), [0, 0, -0.5, 1, 1.5]),
        (response(FIRST[:14], "反对"), [0, 0, -0.5, 0, -0.5]),
        (response(FIRST, ""), [0, 0, 0, 0, 0]),
        (response(FIRST).replace("</think>", ""), [-1, 0, 0, 0, -1]),
        ("Well. <think>" + response(FIRST), [-1, 0, 0, 0, -1]),
        ("<think>\n" + response(FIRST), [0, 0, 0.4, 1, 2.4]),
        (response(FIRST).replace("(", "\uff08"), [0, 0, 0.4, 1, 2.4]),
    ],
    ids=lambda value: str(len(value)),
)
def test_worked_examples(manager, tokenizer, text, wanted):
    (score,), extras, _ = scores_of(manager, batch_of(tokenizer, [text], **ROW))
    parts = [extras[f"{name}_score"][0] for name in ("format", "count", "sim", "answer")]
    assert [*parts, score] == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(("comments", "score"), [(np.array(["x", "y"]), 2.4), ([], 1.5)])
def test_the_other_layout_and_no_real_comments(manager, tokenizer, comments, score):
    data = batch_of(tokenizer, [response(FIRST)], reward_model={"ground_truth": "支持", "real_comments": comments})
    assert scores_of(manager, data)[0] == pytest.approx([score])


def test_a_comment_never_runs_into_the_next():
    assert scoring.parse("【x】(反对评论1)【y】(支持评论2)【z】 (支持评论3)【w\n】(支持评论4)</think>").comments == [
        "y",
        "x",
    ]
    assert scoring.parse("【" * 300_000 + "</think>").comments == []


def test_a_batch_is_embedded_at_once_and_real_comments_only_once(manager, tokenizer):
    data = batch_of(tokenizer, [response(FIRST), response(["b", "a", *FILLERS]), "junk"], **ROW)
    assert scores_of(manager, data)[0] == scores_of(manager, data)[0]
    assert manager.batches == [["x", "y", "a", "b"], ["a", "b"]]


def test_a_real_embedder_prefers_comments_like_the_real_ones(tokenizer):
    manager = MedeaRewardManager(tokenizer, embedding_model="sentence-transformers/all-MiniLM-L6-v2", min_comments=2)
    real = ["This bread recipe is wonderful", "The music is far too loud"]
    texts = [
        response(each) for each in (real, ["A lovely way to bake a loaf", "Turn the sound down"], ["Tax law", "Mars"])
    ]
    _, extras, _ = scores_of(
        manager, batch_of(tokenizer, texts, extra_info={"ground_truth": "支持", "real_comments": real})
    )
    same, similar, unrelated = extras["sim_score"]
    assert same == pytest.approx(1, abs=1e-5) and 0.9 > similar > unrelated + 0.3


@pytest.fixture(scope="module")
def task(tmp_path_factory, tokenizer, model_folder):
    folder = tmp_path_factory.mktemp("medea")
    make_data.main([str(folder), "--comments=2", "--train=64", "--val=2"])
    settings = [
        f"{MODEL}.path={fitted_model(tokenizer, folder / 'train.jsonl', folder, 250)}",
        f"data.train_files={folder}/train.jsonl",
    ]
    settings += [
        "data.max_prompt_length=200",
        "data.max_response_length=120",
        f"{ACTOR}.optim.lr=1e-5",
        f"{ROLLOUT}.temperature=0.6",
    ]
    settings += [
        f"reward_model.reward_kwargs={{embedding_model: {model_folder()}, min_comments: 2, reward_num_processes: 8}}"
    ]
    return folder, [*settings, "reward_model.reward_manager=index_pr"]


def test_a_run_gets_varied_rewards_and_says_what_it_does_not_use(job, task, capsys):
    metrics = job.run(*task[1], f"{ACTOR}.use_kl_loss=true")
    assert_varied_rewards_reach_the_update(metrics)
    assert metrics[0]["reward/sim_score/max"] > 0
    assert "reward_model.reward_kwargs.reward_num_processes, custom_reward_function" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra_info": {}}, "real_comments"),
        ({"extra_info": {"real_comments": "one"}}, "must be a list of texts"),
        ({"reward_model": {}}, "must be the label"),
        ({"videos": ["clip.mp4"]}, "frames as images"),
    ],
)
def test_rows_are_checked_at_load(job, task, change, message):
    rows = read_jsonl(task[0] / "val.jsonl")
    with pytest.raises(DataError, match=f"bad.jsonl, line 2: .*{message}"):
        job.run(*task[1], f"data.train_files={write_jsonl(job.folder / 'bad.jsonl', [rows[0], rows[1] | change])}")


def test_a_cover_and_seven_frames_reach_a_vision_model(job, task, vision_folder, capsys):
    make_data.main([str(job.folder / "data"), "--comments=2", "--train=4", "--val=1", "--images", "--image-size=16"])
    settings = [f"{MODEL}.path={vision_folder()}", f"data.train_files={job.folder}/data/train.jsonl"]
    settings += ["data.max_prompt_length=300", "data.max_response_length=4", f"{ACTOR}.entropy_coeff=0.1"]
    metrics = job.run(*task[1], *settings)
    assert "A row's images take up to 32 tokens" in capsys.readouterr().out
    assert all(row["actor/grad_norm"] > 0 and row["rollout/logprob_diff_max"] < 1e-3 for row in metrics)


def test_the_script_for_images_plans_to_share_them(tmp_path):
    make_data.main([str(tmp_path), "--train=1", "--val=1", "--images", "--image-size=16"])
    files = {"TRAIN_FILES": tmp_path / "train.jsonl", "VAL_FILES": tmp_path / "val.jsonl"}
    plan = run_script("recipe/medea/train_vision.sh", "trainer.dry_run=true", **files)
    assert "Qwen3-VL" in plan and "up to 8 images" in plan and "up to 24,576 tokens" in plan


def test_an_embedder_that_does_not_load_stops_the_start(job, task):
    with pytest.raises(ConfigError, match="embedding_model=/absent"):
        job.run(*task[1], "reward_model.reward_kwargs={embedding_model: /absent}")


def test_the_laptop_task_leaves_the_label_to_rl(tmp_path):
    laptop_data.main([str(tmp_path)])
    sft, train, val = (read_jsonl(tmp_path / f"{split}.jsonl") for split in ("sft", "train", "val"))
    for row in sft:
        high, low = map(scoring.parse, row["responses"])
        assert (high.label, low.label, len(set(high.comments))) == ("High", "Low", 2) and high.comments == low.comments
    titles = [{row["prompt"][-1]["content"] for row in rows} for rows in (sft + train, val)]
    assert not titles[0] & titles[1] and [row["reward_model"]["ground_truth"] for row in train] == ["High", "Low"] * 128
