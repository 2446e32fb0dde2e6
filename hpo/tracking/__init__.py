"""Where a run's metrics go: metrics.jsonl always, and the loggers that `trainer.logger` names."""

from hpo.tracking.tracker import Tracker

__all__ = ["Tracker"]
