"""A logger for MLflow, which is an optional dependency."""

import os
import re
import time
from typing import Any

from hpo import atomic
from hpo.config.keys import leaves
from hpo.config.saving import without_secrets
from hpo.errors import import_extra
from hpo.tracking.logger import SAMPLE_COLUMNS, Metrics, RunInfo, Service


class MLflowLogger(Service):
    """It logs to MLFLOW_TRACKING_URI, or else to MLflow's own default."""

    def __init__(self, run: RunInfo) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow, self._info = import_extra("mlflow", "mlflow", "trainer.logger=mlflow"), run

    def start(self) -> None:
        run, id_file, trainer = self._info, self._info.folder / "mlflow_run_id.txt", self._info.config.trainer
        self._client = client = self._mlflow.MlflowClient()
        if stored := run.stored_id(id_file):
            self._id = stored
            client.update_run(self._id, status="RUNNING")
            return  # MLflow's parameters cannot change.
        found = client.get_experiment_by_name(trainer.project_name)
        experiment = found.experiment_id if found else client.create_experiment(trainer.project_name)
        self._id = client.create_run(experiment, run_name=trainer.experiment_name).info.run_id
        atomic.write_text(id_file, self._id)
        settings = leaves(without_secrets(run.config))
        client.log_batch(self._id, params=[self._mlflow.entities.Param(_allowed(k), str(v)) for k, v in settings])

    def log(self, step: int, metrics: Metrics) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        self._client.log_batch(
            self._id, [metric(_allowed(name), float(each), now, step) for name, each in metrics.items()]
        )

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        shown = [{name: sample[name] for name in SAMPLE_COLUMNS} for sample in samples]
        self._client.log_dict(self._id, {"samples": shown}, f"val_generations/step_{step}.json")

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _allowed(name: str) -> str:
    """Return the name in the characters that MLflow takes. It must also be a plain relative path."""
    parts = re.sub(r"[^\w./: -]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]
