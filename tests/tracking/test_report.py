import json
import re
import subprocess
import sys

import pytest

from hpo.cli import main
from hpo.tracking.report.signs import warning_signs
from hpo.trainer.learn.learner import Learner
from tests.support.runs import ACTOR, REPOSITORY, ROLLOUT, write_jsonl

FAILS_AT_TIMES = r"""
def compute_score(data_source, solution_str, ground_truth, extra_info):
    if sum(solution_str.encode()) % 4 == 0:
        raise ValueError("cannot read \x1b[2J" + solution_str)
    return len(solution_str)
"""


def data_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def steps_of(folder):
    """Those in the report's time chart, and those in its browser."""
    (run,) = data_of(folder / "report.html")["runs"]
    timed = [step for step, _ in run["series"].get("timing_s/step", [])]
    return timed, [f"{each['split'][0]}{each['step']}" for each in run["samples"]]


@pytest.mark.parametrize("ending", [KeyboardInterrupt, RuntimeError])
def test_the_report_follows_saves_a_bad_end_and_a_resume(job, monkeypatch, ending):
    folder, update, seen = job.folder / "run", Learner.update, {}
    settings = ["trainer.save_freq=2", "trainer.total_training_steps=4"]

    def watched(self, batch, step, metrics):
        seen[step] = steps_of(folder) if step > 1 else None
        if step == 4:
            raise ending
        update(self, batch, step, metrics)

    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(Learner, "update", watched)
        job.run(*settings)
    assert seen[3] == seen[4] == ([1, 2], ["t1", "t2"])
    assert steps_of(folder) == ([1, 2, 3], ["t1", "t2", "t3"])
    earlier = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder / 'global_step_2'}"]
    job.run(*settings, *earlier, "trainer.total_training_steps=2")  # It goes back there, and has nothing to do.
    assert steps_of(folder) == ([1, 2], ["t1", "t2"])


def test_a_run_shows_its_own_curves_samples_and_failures(job, capsys):
    folder, validation = job.folder / "run", f"data.val_files={job.data}"
    failing = [
        f"custom_reward_function.path={job.write('fails.py', FAILS_AT_TIMES)}",
        "reward_model.max_error_rate=0.9",
        *(f"{ROLLOUT}.val_kwargs.{each}" for each in ("do_sample=true", "temperature=1")),
    ]
    metrics = job.run(*failing, validation, f"{ACTOR}.use_kl_loss=true", "trainer.save_freq=1")
    warnings = capsys.readouterr().err
    assert r"cannot read \x1b[2J" in warnings and "\x1b" not in warnings

    data = data_of(folder / "report.html")
    (run,) = data["runs"]
    assert all(data["charts"].values()) and len(data["charts"]) == 6
    episodes = [episode for group in run["samples"][0]["groups"] for episode in group["episodes"]]
    scores = [episode["score"] for episode in episodes if not episode["error"]]
    assert len(episodes) == 8 and sum(scores) / len(scores) == metrics[1]["critic/score/mean"]
    assert run["series"]["critic/score/mean"][0] == [1, pytest.approx(metrics[1]["critic/score/mean"], rel=1e-5)]

    job.run(*failing, validation, "trainer.val_only=true")  # The checkpoint's first validation joins the run.
    assert steps_of(folder) == ([1, 2], ["t1", "t2", "v0", "v2"])
    job.run(validation, "trainer.val_only=true")
    assert steps_of(folder / "val_only") == ([], ["v2"])
    job.run("trainer.resume_mode=disable", "trainer.total_training_steps=1")
    assert steps_of(folder) == ([1], ["t1"])


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Directories with nothing but metrics."""
    monkeypatch.chdir(tmp_path)
    for name, rows in {"a/run": [{"step": 1}], "b/run": [{"step": 2}], "empty": []}.items():
        (tmp_path / name / "final").mkdir(parents=True)
        write_jsonl(tmp_path / name / "metrics.jsonl", rows)
    return tmp_path


def test_the_command_needs_only_metrics_and_no_torch(runs):
    code = f"import sys; from hpo.cli import main; main(['report', '{runs}/a/run']); assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True)
    assert printed == f"Wrote {runs / 'a/run/report.html'}\n" and steps_of(runs / "a/run") == ([], [])


def test_a_comparison_tells_runs_of_one_name_apart(runs, capsys):
    (runs / "a/run/config.yaml").write_text("a: [")
    main(["report", "a/run", "b/run", "a/run/"])
    assert [run["name"] for run in data_of(runs / "comparison.html")["runs"]] == ["a/run", "b/run"]
    assert "not valid YAML" in capsys.readouterr().err and not (runs / "a/run/report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a/run missing", "missing is not a folder"),
        ("a", "no metrics.jsonl. Did you mean a/run?"),
        ("a/run/final", "a/run?"),
        ("empty", "holds no step"),
        ("a/run -o a/run/metrics.jsonl", "ends in .html"),
        ("a/run -o a/run/metrics.jsonl/x.html", "Could not make the report"),
    ],
)
def test_the_command_names_what_is_wrong(runs, capsys, arguments, message):
    with pytest.raises(SystemExit, match="1"):
        main(["report", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "healthy", "sick", "words"),
    [
        ("actor/entropy", (1.0, 0.5), (1.0, 0.02), "Entropy has collapsed, from 1 to 0.02"),
        ("response_length/clip_ratio", (0.3, 0.3), (0.05, 0.4), "40% of the responses reach the length limit"),
        ("training/equal_group_ratio", (0.9, 0.3), (0.3, 0.9), "in 90% of them"),
        ("rollout/logprob_diff_mean", (0.01, 0.02), (1e-5, 0.01), "The engine has drifted"),
    ],
)
def test_each_warning_sign_shows_only_when_its_metric_has_gone_wrong(name, healthy, sick, words):
    def signs(values, steps=20):
        return warning_signs({n: {name: values[n >= steps / 2], "actor/grad_norm": 1} for n in range(steps)}, {})

    (sign,) = signs(sick)
    assert words in sign and not signs(healthy) and not signs(sick, steps=4) and not signs((None, "text"))
