"""The server. It starts when an episode first asks for it, and runs on the episodes' event loop."""

import logging
import resource
import secrets
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from hpo.agents.episode import Access, Episode
from hpo.agents.http.session import Session
from hpo.background import BackgroundLoop
from hpo.config.agent_schema import EndpointConfig
from hpo.errors import ConfigError

_BACKLOG = 4096  # A step's episodes all connect at once.


class Endpoint:
    def __init__(self, settings: EndpointConfig, model: str, loop: BackgroundLoop) -> None:
        self._settings, self._model, self._loop = settings, model, loop
        self._sessions: dict[str, Session] = {}
        self._lock = threading.Lock()  # An episode may ask from its own thread.
        self._url = ""
        self._runner: Future[Any] | None = None

    def admit(self, episode: Episode) -> Access:
        """Return the address, and a new key that plays this episode."""
        with self._lock:
            if self._runner is None:
                self._runner = self._loop.submit(self._serve(self._listen()))
        key = f"sk-hpo-{secrets.token_hex(24)}"
        self._sessions[key] = Session(episode, self._settings.split_reasoning)
        return Access(self._url, key)

    def revoke(self, key: str) -> None:
        self._sessions.pop(key).close()

    def close(self) -> None:
        if self._runner and not self._runner.cancelled():
            self._loop.run(self._runner.result().cleanup())

    def _listen(self) -> socket.socket:
        """Open the port at once. Connections wait in its backlog until the event loop serves them."""
        host, port = self._settings.host, self._settings.port
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listening = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {host}, port {port} (actor_rollout_ref.rollout.agent.endpoint): {error}"
            ) from None
        with suppress(OSError, ValueError):  # Each connection is an open file, and the usual limit is 1,024.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self._url = f"http://{name}:{listening.getsockname()[1]}/v1"
        return listening

    async def _serve(self, listening: socket.socket) -> Any:
        from aiohttp import web  # Imported late, as most runs have no endpoint.

        from hpo.agents.http.handler import Handler

        application = web.Application(client_max_size=int(self._settings.max_body_mb * 2**20))
        application.router.add_route("*", "/{path:.*}", Handler(self._sessions, self._model).handle)
        silent = logging.Logger(__name__, logging.CRITICAL)  # aiohttp would quote a bad request, with its key.
        runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, logger=silent, shutdown_timeout=1
        )
        await runner.setup()
        await web.SockSite(runner, listening, backlog=_BACKLOG).start()
        return runner
