"""Starts the engine's process and the HTTP server, and stops them in order."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.engine.loading import engine_options, open_engine
from logitrt.api.errors import EngineError
from logitrt.api.server.app import build_app
from logitrt.api.server.connections import MAX_IDLE_SECONDS, Connection, SlowClients
from logitrt.api.server.limits import MAX_WORKER_THREADS
from logitrt.api.server.metrics import Metrics
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.settings import ServerSettings

logger = logging.getLogger("logitrt")

# The event loop gives up the GIL at every socket call, and then waits this long for a thread that is busy with a large
# request. At Python's 5 ms, those waits would be most of a small request's time.
_GIL_SWITCH_SECONDS = 0.0002
_SECONDS_TO_SEND_ERRORS = 5  # after the shutdown timeout, so that cancelled requests can be told


def run_server(
    model: str, settings: ServerSettings, *, revision: str | None, tokenizer: str | None, **llm_options: Any
) -> None:
    """Returns after SIGTERM or Ctrl-C. The keywords are those of `LLM`."""
    options = replace(engine_options(**llm_options), is_served=True)
    # The port is bound before the model loads, so one that is in use is known at once.
    with _bind(settings.host, settings.port) as server_socket:
        metrics = Metrics()
        engine = open_engine(
            model, options, revision=revision, tokenizer=tokenizer, own_process=True, stat_logger=metrics
        )
        try:
            slow_clients = SlowClients(settings.client_timeout, metrics.record_dropped_client)
            served = ServedModel(engine, settings)
            metrics.watch(engine, slow_clients, served.adapters.loaded)
            served.warm_up()
            app = build_app(served, metrics)
            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
            gc.freeze()  # or each full collection would stop every client, to look through all that we have imported
            _HttpServer(app, engine, slow_clients, settings).listen_and_serve(server_socket)
        finally:
            engine.shutdown()


def _bind(host: str, port: int) -> socket.socket:
    """The socket does not listen yet, so connections are refused until we can answer them."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        server_socket = socket.socket(family, socket_type, protocol)
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server_socket.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    return server_socket


class PooledServer(uvicorn.Server):
    """asyncio's own pool has four threads more than there are cores. A few large requests would fill it."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_WORKER_THREADS, "logitrt-request"))
        await super().startup(sockets)


class _HttpServer(PooledServer):
    def __init__(self, app: ASGIApp, engine: EngineHandle, slow_clients: SlowClients, settings: ServerSettings) -> None:
        config = uvicorn.Config(
            app,
            http=cast(type[Connection], partial(Connection, slow_clients=slow_clients)),
            access_log=False,  # a query string may hold a prompt or a key
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=MAX_IDLE_SECONDS,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + 2 * _SECONDS_TO_SEND_ERRORS,
        )
        super().__init__(config)
        self._engine = engine
        self._settings = settings

    def listen_and_serve(self, server_socket: socket.socket) -> None:
        # Once it has stopped for a signal, uvicorn raises that signal again. With our handler, the status is then 0.
        signal.signal(signal.SIGINT, self._request_exit)
        signal.signal(signal.SIGTERM, self._request_exit)

        address, port = server_socket.getsockname()[:2]
        if self._settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
            logger.warning("anyone who can reach %s can use this server; consider --api-key", address)
        server_socket.listen(self.config.backlog)
        url_host = f"[{address}]" if server_socket.family == socket.AF_INET6 else address
        logger.info("serving %s at http://%s:%d", self._settings.served_model_names[0], url_host, port)
        self.run([server_socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # At the timeout uvicorn would cut requests off. Stopping the engine first ends them with a proper error.
        loop = asyncio.get_running_loop()
        loop.call_later(self._settings.shutdown_timeout, lambda: self._engine.shutdown(wait=False))
        loop.call_later(self._settings.shutdown_timeout + _SECONDS_TO_SEND_ERRORS, self._drop_clients)
        control = self._engine.control
        if control.is_paused or control.is_sleeping or control.needs_weights:  # so no request would ever finish
            with suppress(EngineError):
                control.pause("abort")
        await super().shutdown(sockets)

    def _drop_clients(self) -> None:
        for connection in list(self.server_state.connections):
            cast(Connection, connection).drop("shutdown")

    def _request_exit(self, signal_number: int, frame: FrameType | None) -> None:
        self.should_exit = True
