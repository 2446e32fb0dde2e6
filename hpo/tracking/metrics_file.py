"""metrics.jsonl: one flat object a step, each step once."""

import json
import math
from itertools import count
from pathlib import Path
from typing import Any

from hpo import atomic
from hpo.tracking.logger import Metrics


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"
        self._steps = set(self._read())

    def __contains__(self, step: int) -> bool:
        return step in self._steps

    def log(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN, and strict readers refuse a whole file for one.
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        if step <= max(self._steps, default=-1):
            rows = self._read()
            self._write(rows | {step: rows.get(step, {}) | row})
        else:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
            self._steps.add(step)

    def rewind(self, step: int, keep_copy: bool) -> None:
        """Drop the rows after `step`, which the run is about to write again."""
        rows = self._read()
        kept = {number: row for number, row in rows.items() if number <= step}
        if keep_copy and len(kept) < len(rows):
            copies = (self.path.with_name(f"metrics.earlier-{number}.jsonl") for number in count(1))
            atomic.write_text(next(path for path in copies if not path.exists()), self.path.read_text(encoding="utf-8"))
        self._write(kept)

    def _read(self) -> dict[int, dict[str, Any]]:
        rows = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            try:
                row = json.loads(line)
            except ValueError:
                continue  # Half a line, from a process that was killed.
            rows[row["step"]] = row
        return rows

    def _write(self, rows: dict[int, dict[str, Any]]) -> None:
        atomic.write_text(self.path, "".join(json.dumps(rows[step]) + "\n" for step in sorted(rows)))
        self._steps = set(rows)
