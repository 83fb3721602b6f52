"""A TCP proxy on the loopback interface that loses chosen replies."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def run_proxy(server_address, should_lose_reply):
    """Yield the proxy's port. If `should_lose_reply(request)`, disconnect once the server replies."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            client, is_cut = self.request, False
            with suppress(OSError), socket.create_connection(server_address) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while True:
                    source = select.select([client, server], [], [])[0][0]
                    data = source.recv(1 << 20)
                    if not data or (source is server and is_cut):
                        return
                    if source is client:
                        is_cut = is_cut or should_lose_reply(data)
                    (server if source is client else client).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()
