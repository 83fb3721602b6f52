"""A closed-loop HTTP load generator for loopback. It is light, because it shares the server's cores."""

import json
import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class LoadResult:
    seconds: float
    latencies: list[float]
    bodies: list[bytes]  # In the order of the requests.


def send_requests(ports: Sequence[int], documents: Sequence[object], client_count: int) -> LoadResult:
    """POST each of `documents` to `/predict` once. Each client has one connection, to one of `ports`."""
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    payloads = (json.dumps(document).encode() for document in documents)
    requests = enumerate([b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body) for body in payloads])
    latencies = [0.0] * len(documents)
    bodies = [b""] * len(documents)
    in_flight: dict[socket.socket, tuple[int, float, bytearray]] = {}

    def send_next(client: socket.socket) -> None:
        if entry := next(requests, None):
            index, request = entry
            in_flight[client] = index, time.perf_counter(), bytearray()
            client.sendall(request)
        else:
            in_flight.pop(client, None)
            selector.unregister(client)

    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        start = time.perf_counter()
        for number in range(client_count):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", ports[number % len(ports)])))
            selector.register(client, selectors.EVENT_READ, client)
            send_next(client)
        while in_flight:
            if not (events := selector.select(_TIMEOUT_SECONDS)):
                raise TimeoutError(f"No response for {_TIMEOUT_SECONDS} s.")
            for key, _ in events:
                index, sent_at, response = in_flight[key.data]
                if not (data := key.data.recv(1 << 16)):
                    raise ConnectionError("The server closed a connection.")
                response += data
                if (body := _extract_body(response)) is not None:
                    latencies[index] = time.perf_counter() - sent_at
                    bodies[index] = body
                    send_next(key.data)
        return LoadResult(time.perf_counter() - start, latencies, bodies)


def _extract_body(response: bytearray) -> bytes | None:
    """Return the body, or None if `response` is incomplete."""
    head, _, body = response.partition(b"\r\n\r\n")
    if not body or len(body) < int(head.partition(b"content-length:")[2].partition(b"\r")[0]):
        return None
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(response.decode())
    return bytes(body)
