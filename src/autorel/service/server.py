"""Listening on a port, and stopping without dropping a request."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from autorel.errors import AutorelError

DRAIN_SECONDS = 60
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that none sends on one that is just being closed."""


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise AutorelError(f"Cannot listen on {host}, port {port}: {error}. Choose another host= or port=.") from error


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[threading.Event]:
    """Serve until the block ends, and then finish the requests in flight. The event is set if the server stops.

    The server has its own thread, so signals stay with the caller, and a notebook's event loop is not in the way.
    """
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server, stopped = uvicorn.Server(config), threading.Event()
    # asyncio sets this only on sockets that it made itself. Without it, each reply's body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run() -> None:
        try:
            server.run([listener])
        finally:
            stopped.set()

    threading.Thread(target=run, name="autorel-server", daemon=True).start()
    try:
        yield stopped
    finally:
        server.should_exit = True
        stopped.wait()
