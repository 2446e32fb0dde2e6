"""Tokenising prompts in batches, on a thread, so that the event loop goes on serving the episodes."""

import asyncio
from functools import partial

from hpo.background import in_daemon_thread
from hpo.data.dataset import Prompt, PromptDataset

_BATCH = 64


class PromptLoader:
    def __init__(self, dataset: PromptDataset, all_at_once: bool) -> None:
        """With `all_at_once`, prompts that were asked for together arrive together, so timing decides no batch."""
        self._dataset, self._batch = dataset, None if all_at_once else _BATCH
        self._waiting: list[tuple[int, asyncio.Future[Prompt]]] = []
        self._loading: asyncio.Task[None] | None = None

    def load(self, row: int) -> "asyncio.Future[Prompt]":
        """Return a future of the row's prompt. Futures are settled in the order of the calls."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((row, future))
        if self._loading is None or self._loading.done():  # It starts on the loop's next turn, after the other calls.
            self._loading = asyncio.create_task(self._load_waiting())
        return future

    async def _load_waiting(self) -> None:
        while batch := self._waiting[: self._batch]:
            del self._waiting[: len(batch)]
            try:
                prompts = await in_daemon_thread(partial(self._prompts, [row for row, _ in batch]))
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), prompt in zip(batch, prompts, strict=True):
                    if not future.done():
                        future.set_result(prompt)

    def _prompts(self, rows: list[int]) -> list[Prompt]:
        if type(self._dataset).__getitem__ is PromptDataset.__getitem__:
            return self._dataset.prompts(rows)
        return [self._dataset[row] for row in rows]  # Any other sequence has its own way to make a prompt.
