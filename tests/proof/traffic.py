"""Steady requests to every app, each on a connection of its own, except for the app that keeps them alive."""

import asyncio
import re
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Self

import apps
from apps import App
from shell import wait_for

PER_SECOND = 20
# A prime above the number of nodes, so that round robin gives each of them slow requests.
SLOW_EVERY = 7
TIMEOUT = 12
LONGEST_RUN = 600
END = b"\r\n\r\ndone\n"

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Request:
    app: App
    path: str
    sent: float
    ended: float | None = None
    error: str | None = None
    is_resent: bool = False


async def _exchange(connection: Connection, request: Request) -> bytes:
    reader, writer = connection
    if request.app != apps.KEEP_ALIVE:
        writer.write(f"GET {request.path} HTTP/1.0\r\n\r\n".encode())
        return await reader.read()
    writer.write(f"GET {request.path} HTTP/1.1\r\nHost: app\r\n\r\n".encode())
    try:
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        return head + await reader.readexactly(int(length[1]) if length else 0)
    except asyncio.IncompleteReadError as cut:
        return cut.partial
    except ConnectionResetError:
        return b""


async def _ask(request: Request, idle: deque[Connection]) -> bytes:
    """Like any HTTP client, it sends a request again if a connection that was idle closes without a byte of answer."""
    while idle and idle[0][0].at_eof():
        idle.popleft()[1].close()
    is_reused = bool(idle) and not request.is_resent
    connection = idle.popleft() if is_reused else await asyncio.open_connection("127.0.0.1", request.app.front_port)
    reply = b""
    try:
        reply = await _exchange(connection, request)
    finally:
        if request.app == apps.KEEP_ALIVE and reply.endswith(END) and b"close" not in reply:
            idle.append(connection)
        else:
            connection[1].close()
    if is_reused and not reply:
        request.is_resent = True
        return await _ask(request, idle)
    return reply


async def _send(request: Request, idle: deque[Connection]) -> None:
    try:
        async with asyncio.timeout(TIMEOUT):
            reply = await _ask(request, idle)
        if reply.split()[1:2] != [b"200"] or not reply.endswith(END):
            request.error = f"{reply.splitlines()[0]!r} ({len(reply)} bytes)" if reply else "no reply"
    except OSError as error:
        request.error = repr(error)
    request.ended = time.time()


class Traffic:
    """Flows inside a `with` block, whose end waits for the last answer."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._flow()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    async def _flow(self) -> None:
        idle: dict[App, deque[Connection]] = {app: deque() for app in apps.ALL}
        async with asyncio.TaskGroup() as tasks:
            for tick in range(LONGEST_RUN * PER_SECOND):
                if self._stop.is_set():
                    return
                # It does not wait for answers, so an outage is not sampled less for being slow.
                for app in apps.ALL:
                    request = Request(app, "/" if tick % SLOW_EVERY else "/slow", time.time())
                    self.requests.append(request)
                    tasks.create_task(_send(request, idle[app]))
                await asyncio.sleep(1 / PER_SECOND)

    def await_calm(self) -> None:
        """Waits until a second's worth of quick requests, all sent from now on, have succeeded in a row."""
        first, enough = len(self.requests), PER_SECOND * len(apps.ALL)

        def is_calm() -> bool:
            streak = 0
            for request in self.requests[first:]:
                if request.path == "/":
                    streak = streak + 1 if request.ended and not request.error else 0
                    if streak == enough:
                        return True
            return False

        wait_for("every app to answer", is_calm)

    def failed(self) -> list[Request]:
        return [request for request in self.requests if request.error or not request.ended]
