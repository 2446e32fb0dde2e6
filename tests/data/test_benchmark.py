import runpy

import pytest

from tests.support.runs import REPOSITORY


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "json", "csv"])
def test_the_loading_benchmark_runs_at_a_toy_size(tmp_path, tokenizer, model_folder, suffix):
    script, path = runpy.run_path(str(REPOSITORY / "benchmarks" / "loading.py")), tmp_path / f"rows.{suffix}"
    script["write"](path, script["make_rows"](20, 5, tokenizer))
    report = script["measure"](path, [f"actor_rollout_ref.model.path={model_folder()}"])
    assert report.startswith(f"{suffix}: 20 rows kept")
