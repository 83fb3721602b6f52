"""The listening socket, and uvicorn's settings."""

import ipaddress
import os
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gmv_graphdb.errors import InvalidInput
from gmv_graphdb.service.limits import MAX_HEADER_BYTES

_SHUTDOWN_TIMEOUT_SECONDS = 30


class _BoundedHeaderProtocol(HttpToolsProtocol):
    """httptools would buffer a URL, header or trailer of any size, before the token is checked."""

    _header_bytes = 0  # Received since the last byte of a body or the end of a request.

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {MAX_HEADER_BYTES >> 10} KiB.")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


def bind_socket(host: str, port: int, has_token: bool) -> socket.socket:
    """Bind without listening, so that connections are refused until the model is ready."""
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"--host {host!r} is not an address of this machine: {error}.") from error
    family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidInput(
            f"--host {host!r} is not a loopback address, so other machines could query the model. "
            "Set GMV_SERVE_TOKEN, or give --token-file."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # On Windows, this option lets another process take over the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _describe_listen_error(host, port, error) from error
    return listener


def start_listening(listener: socket.socket) -> str:
    """Accept connections into the backlog, and return the server's URL."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise _describe_listen_error(host, port, error) from error
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(application: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        application,
        http=_BoundedHeaderProtocol,
        ws="none",
        lifespan="on",
        interface="asgi3",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def _describe_listen_error(host: str, port: int, error: OSError) -> InvalidInput:
    return InvalidInput(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port.")
