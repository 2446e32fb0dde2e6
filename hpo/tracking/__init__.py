"""Where a run's metrics go: metrics.jsonl and the report always, and the loggers that `trainer.logger` names."""

from hpo.tracking.tracker import Tracker

__all__ = ["Tracker"]
