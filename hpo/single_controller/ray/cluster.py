"""Joining a Ray cluster, or starting a private one that nothing outside this machine can reach."""

import atexit
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node

from hpo.errors import ConfigError
from hpo.single_controller.environment import environment

_CONNECT_SECONDS = 10


@contextmanager
def connected(address: str | None, options: Mapping[str, Any], processes: int = 1) -> Iterator[None]:
    """Be part of the cluster at `address`, or else of a new one with room for `processes`.

    `options` are for `ray.init`. A connection that the caller has made already is used as it is.
    """
    if ray.is_initialized():
        yield
        return
    options = {"logging_level": logging.ERROR, **_without_nulls(options), "address": address or "local"}
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(_on_loopback_only())
            options = {"include_dashboard": False, "num_cpus": max(os.cpu_count() or 1, processes), **options}
            if not options["include_dashboard"]:
                # Ray would still start the dashboard's process, which asks cloud metadata services where it is running,
                # even with usage statistics off.
                stack.enter_context(patch.object(Node, "start_api_server"))
        else:
            _check_reachable(address)
        stack.callback(ray.shutdown)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(**options)
        except (ConnectionError, RuntimeError, TypeError, ValueError) as error:
            action = f"join the Ray cluster at {address}" if address else "start Ray"
            raise ConfigError(f"Cannot {action}: {error}") from error
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own there.
        yield


def connect_for_good(processes: int) -> None:
    """For a program that builds a pool without connecting first. Ray's own default cluster would not be private."""
    if not ray.is_initialized():
        address, connection = os.environ.get("RAY_ADDRESS"), ExitStack()
        connection.enter_context(connected(None if address in ("", "local") else address, {}, processes))
        atexit.register(connection.close)


def gpus_per_node() -> int:
    """Of the nodes that have GPUs, the fewest on any."""
    counts = (int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"])
    return min(filter(None, counts), default=0)


def _without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    """verl's scripts pass them for "not set", and Ray refuses some."""
    kept = {name: _without_nulls(value) if isinstance(value, Mapping) else value for name, value in options.items()}
    return {name: value for name, value in kept.items() if value is not None and value != {}}


def _check_reachable(address: str) -> None:
    """Ray would go on trying for many minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.scheme in ("http", "https"):
        raise ConfigError(f"{address} is a Ray dashboard, which is for `ray job submit`. Name the head's HOST:PORT.")
    try:
        socket.create_connection((parts.hostname, parts.port or 6379), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ConfigError(f"No Ray cluster answers at {address}: {error}.") from error


@contextmanager
def _on_loopback_only() -> Iterator[None]:
    """Ray's switch for single-machine use. Without it, even 127.0.0.1 is replaced by the machine's real address."""
    settings = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with environment(**settings), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):  # It is read at import.
        yield
