"""A torch profiler trace of everything that one process does in a step."""

from collections.abc import Collection
from pathlib import Path

from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile


class StepProfiler:
    def __init__(self, device: str, contents: Collection[str] = ()) -> None:
        has_kernels = device == "cuda" and ("cuda" in contents or not contents)
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * has_kernels]
        every_thread = _ExperimentalConfig(profile_all_threads=True)  # The engine has its own thread.
        self._profile = profile(
            activities=activities,
            profile_memory="memory" in contents,
            record_shapes="shapes" in contents,
            with_stack="stack" in contents,
            experimental_config=every_thread,
            acc_events=True,
        )
        self._profile.start()

    def stop(self, trace: Path) -> None:
        self._profile.stop()
        trace.parent.mkdir(parents=True, exist_ok=True)
        self._profile.export_chrome_trace(str(trace))
