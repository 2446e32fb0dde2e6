"""A cap on the episodes that are under way."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Places:
    """A semaphore of which a caller takes several places at once. Callers are served in the order of their coming."""

    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._first_in_line, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def taken(self, wanted: int) -> AsyncIterator[None]:
        wanted = min(wanted, self._count)  # A group that is larger than the cap runs alone.
        async with self._first_in_line:
            while self._free < wanted:
                self._freed.clear()
                await self._freed.wait()
            self._free -= wanted
        try:
            yield
        finally:
            self._free += wanted
            self._freed.set()
