import errno
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hpo.config import Config
from hpo.errors import ConfigError
from hpo.tracking import Tracker, guarded
from hpo.tracking.logger import RunInfo
from hpo.tracking.metrics_file import MetricsFile
from hpo.tracking.services import TensorBoardLogger, WandbLogger
from tests.support.runs import REPOSITORY, disk_full_at, is_running, read_jsonl, wait_until

ROWS = [{"step": step, "a": step} for step in (1, 2, 3)]
REAL_WANDB = """
import pathlib, psutil
from hpo.config import Config
from hpo.tracking import Tracker, guarded
from hpo.tracking.logger import RunInfo
from hpo.tracking.metrics_file import MetricsFile

config, folder = Config(), pathlib.Path.cwd()
config.trainer.logger = ["wandb"]
for hangs in (False, True):
    with Tracker(RunInfo(config, folder, 0, 1), MetricsFile(folder)) as tracker:
        tracker.log(1, {"actor/lr": 0.125})
        if hangs:
            (child,) = psutil.Process().children()
            (folder / "pid").write_text(str(child.pid))
            child.suspend()
            guarded.CLOSE_SECONDS = 0.1
"""


def tracker_for(folder, *loggers):
    config = Config()
    config.trainer.logger = list(loggers)
    return Tracker(RunInfo(config, folder, 0, 3), MetricsFile(folder))


@pytest.fixture(params=[("wandb", WandbLogger), ("tensorboard", TensorBoardLogger)], ids=lambda pair: pair[0])
def service(request, monkeypatch):
    """Its name, its class with methods that do nothing, and the steps that it was given."""
    name, service_class = request.param
    steps = []
    for method in ("start", "close", "abandon"):
        monkeypatch.setattr(service_class, method, lambda *_: None)
    monkeypatch.setattr(service_class, "log", lambda self, step, metrics: steps.append(step))
    return name, service_class, steps


@pytest.mark.parametrize("method", ["start", "log", "close"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_service_out_of_order_warns_and_the_metrics_stay_whole(tmp_path, monkeypatch, capsys, service, method, fault):
    (name, service_class, _), released = service, threading.Event()

    def broken(*_):
        if fault == "raises":
            raise ConnectionError("no route")
        released.wait()

    monkeypatch.setattr(service_class, method, broken)
    if fault == "hangs":
        for wait in ("ANSWER", "CLOSE", "GRACE"):
            monkeypatch.setattr(guarded, f"{wait}_SECONDS", 0.02)
    with tracker_for(tmp_path, name) as tracker:
        for step in (1, 2, 3):
            tracker.log(step, {"a": step})
    released.set()
    expected = "ConnectionError: no route" if fault == "raises" else f"{name} has not finished"
    assert capsys.readouterr().err.count(expected) == 1
    assert read_jsonl(tmp_path / "metrics.jsonl") == ROWS and (tmp_path / "report.html").exists()


def test_a_service_that_is_only_late_is_reported_and_gets_every_step(tmp_path, monkeypatch, capsys, service):
    (name, service_class, steps), entered, released = service, threading.Event(), threading.Event()
    monkeypatch.setattr(service_class, "log_samples", lambda *_: (entered.set(), released.wait()))
    with tracker_for(tmp_path, name) as tracker:
        tracker.log_samples(0, [])
        entered.wait()
        monkeypatch.setattr(guarded, "ANSWER_SECONDS", 0)
        for step in (1, 2, 3):
            tracker.log(step, {"a": step})
        assert capsys.readouterr().err.count(f"{name} has not answered") == 1 and not steps
        released.set()
    assert steps == [1, 2, 3]


def test_a_missing_extra_is_no_outage(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"pip install '.\[wandb\]'"):
        tracker_for(tmp_path, "wandb")


def test_wandb_without_its_server_records_offline_and_its_hang_lets_the_process_exit(tmp_path, monkeypatch):
    class Gone(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(404)  # Where there is no answer, wandb spends 10 s on retries.

    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # Or it would share the process of an earlier test.
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    with HTTPServer(("127.0.0.1", 0), Gone) as server:
        settings = {"MODE": "online", "BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40}
        for name, value in (settings | {f"{name}_DIR": tmp_path for name in ("DATA", "CACHE", "CONFIG")}).items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        done = subprocess.run([sys.executable, "-c", REAL_WANDB], cwd=tmp_path, capture_output=True, timeout=100)
        server.shutdown()
    warnings = done.stderr.decode()
    assert done.returncode == 0 and "Traceback" not in warnings, warnings
    assert (warnings.count("records offline"), warnings.count("wandb has not finished")) == (2, 1)
    assert any(b"actor/lr" in path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_full_disk_warns_once_and_the_metrics_follow_when_there_is_room(tmp_path, capsys):
    with tracker_for(tmp_path) as tracker:
        tracker.log(1, {"a": 1})
        report = (tmp_path / "report.html").read_text()
        with disk_full_at(len(json.dumps(ROWS[0])) + 5):
            tracker.log(2, {"a": 2})
            tracker.log(3, {"a": 3, "timing_s/save_checkpoint": 1})
        assert read_jsonl(tmp_path / "metrics.jsonl") == ROWS[:1] and (tmp_path / "report.html").read_text() == report
        assert not list(tmp_path.glob(".*.partial"))
    assert [row["a"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [1, 2, 3]
    assert (tmp_path / "report.html").read_text() != report
    warnings = capsys.readouterr().err
    assert warnings.count("metrics.jsonl") == warnings.count("report.html") == 1


def test_samples_are_whole_again_after_a_full_disk(tmp_path):
    samples, groups = tracker_for(tmp_path).samples, [{"episodes": [{}]}]
    samples.add(1, "training", groups)
    with disk_full_at(samples.path.stat().st_size + 5), pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
        samples.add(2, "training", groups)
    samples.add(3, "training", groups)
    assert [each["step"] for each in read_jsonl(samples.path)] == [1, 2, 3]


def test_a_run_trains_though_no_sample_report_or_event_can_be_written(job, capsys):
    for name in ("run/samples.jsonl", "run/report.html", "dumps/1.jsonl"):
        (job.folder / name).mkdir(parents=True)
    tensorboard = ["trainer.logger=[tensorboard]", f"trainer.tensorboard_dir={job.data}/events"]
    assert len(job.run(f"trainer.rollout_data_dir={job.folder / 'dumps'}", *tensorboard)) == 2
    warnings = capsys.readouterr().err
    assert all(each in warnings for each in ("keep samples", "report.html", "write samples to", "start tensorboard"))
