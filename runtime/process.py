"""Where the `EngineCore` runs: in this process, or in one of its own."""

import logging
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Protocol

from logitrt.build.engine.folder import EngineFolder
from logitrt.build.weights.update import checkpoint_names
from logitrt.runtime.adapter_transfer import AdapterReceiver, AdapterSender
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.select import open_executor
from logitrt.runtime.config import EngineOptions
from logitrt.runtime.control.missing_weights import MissingWeights
from logitrt.runtime.core import EngineCore
from logitrt.runtime.messages import EngineOutputs, Message, Shutdown
from logitrt.runtime.scheduler.policy import Scheduler
from logitrt.utils.resources import release_freed_memory

_EXIT_SECONDS = 3  # after a `Shutdown`, a process that has not ended by then is killed
_CHILD_PROGRAM = "from logitrt.runtime.process import _run_child; _run_child()"


class EngineClient(Protocol):
    """The API's end of an `EngineCore`."""

    backend: str
    limits: Limits
    first_stats: dict[str, int]  # the stats before any step

    def send(self, message: Message) -> None:
        """Never waits."""

    def run(self, deliver: Callable[[EngineOutputs], None]) -> None:
        """Delivers outputs until a `Shutdown`, or raises if the core dies. Either way, the device is then free."""


class InprocClient:
    """The core runs on whichever thread calls `run`."""

    def __init__(self, engine: EngineFolder, options: EngineOptions) -> None:
        self.backend, self.executor = open_executor(engine, options)
        self.limits = self.executor.limits
        self._scheduler = Scheduler(
            self.limits, engine.spec.vocab_size, reuse=options.reuse, image_features=self.executor.image_features
        )
        self._missing_weights = MissingWeights(engine.spec.weight_shapes, partial(checkpoint_names, engine.manifest))
        self.first_stats = self._scheduler.take_outputs().stats
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def send(self, message: Message) -> None:
        self._inbox.put(message)

    def run(self, deliver: Callable[[EngineOutputs], None]) -> None:
        try:
            EngineCore(self.executor, self._scheduler, self._missing_weights, self._inbox, deliver).run()
        finally:
            self.executor.close()
            del self._scheduler  # it holds the cached logprobs
            release_freed_memory()


class _Sender:
    """Sends from a thread of its own, so that a busy reader stalls nobody."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._adapters = AdapterSender(self._outbox.put)
        threading.Thread(target=self._run, name="logitrt-sender", daemon=True).start()

    def send(self, item: object) -> None:
        self._outbox.put(item)

    def close(self) -> None:
        self._outbox.put(None)

    def _run(self) -> None:
        with suppress(OSError):  # the other end has gone, which this end's reader reports
            while self._send_next():
                pass

    def _send_next(self) -> bool:
        """Returns False once closed. It is a call of its own, so that no message is held while the next is awaited."""
        message = self._outbox.get()
        if message is None:
            return False
        for item in self._adapters.items_for(message):
            self._connection.send(item)
        return True


class SubprocessClient:
    """The core has a process, and so a GIL, to itself. That process ends when this one does, however this one ends."""

    def __init__(self, engine: EngineFolder, options: EngineOptions) -> None:
        our_socket, child_socket = socket.socketpair()
        with child_socket:
            self.process = _start_child(child_socket.fileno())
        self._connection = Connection(our_socket.detach())
        self._sender = _Sender(self._connection)
        self._is_stopping = False
        try:
            self._sender.send((engine, options))
            loaded = self._receive()
            if isinstance(loaded, Exception):
                raise loaded
        except BaseException:
            self._end_process()
            raise
        self.backend, self.limits, self.first_stats = loaded

    def send(self, message: Message) -> None:
        self._sender.send(message)
        if isinstance(message, Shutdown):
            self._is_stopping = True
            killer = threading.Timer(_EXIT_SECONDS, self.process.kill)  # a step may take long, or hang
            killer.daemon = True
            killer.start()

    def run(self, deliver: Callable[[EngineOutputs], None]) -> None:
        try:
            while True:
                deliver(self._receive())
        except RuntimeError:
            if not self._is_stopping:
                raise
        finally:
            self._end_process()

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"the engine's process ended with status {self.process.wait()}") from None

    def _end_process(self) -> None:
        self._sender.close()
        self.process.kill()
        self.process.wait()


def _start_child(socket_fd: int) -> subprocess.Popen[bytes]:
    log_level = logging.getLogger("logitrt").getEffectiveLevel()
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD_PROGRAM, str(socket_fd), str(log_level)],
        stdin=subprocess.DEVNULL,
        pass_fds=[socket_fd],
        start_new_session=True,  # a Ctrl-C is for the parent, which lets running requests finish
    )


def _run_child() -> None:
    """Loads the engine that the parent names, answers with its limits or with the error, and then runs the core."""
    socket_fd, log_level = map(int, sys.argv[1:])
    connection = Connection(socket_fd)
    logging.basicConfig(format="logitrt: %(message)s")
    logging.getLogger("logitrt").setLevel(log_level)
    try:
        engine, options = connection.recv()
        client = InprocClient(engine, options)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        connection.send(error)
        return
    # A service manager signals every process at once. The parent drains its requests, and then sends `Shutdown`.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    connection.send((client.backend, client.limits, client.first_stats))
    threading.Thread(target=_forward_messages, args=(connection, client), daemon=True).start()
    client.run(_Sender(connection).send)


def _forward_messages(connection: Connection, client: InprocClient) -> None:
    adapters = AdapterReceiver(client.send)
    with suppress(EOFError, OSError):  # the parent has gone
        while True:
            adapters.receive(connection.recv())
    client.send(Shutdown())
