"""The limits on one request. `docs/serve.md` states them."""

MAX_BODY_BYTES = 16 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_ROWS = 1_000
MAX_NODES = 1_000_000  # In all the graphs of a request.
MAX_ATTRIBUTES = 1_000  # Of one graph, over all its node and edge types.
BODY_TIMEOUT_SECONDS = 30
# Of all the request bodies that are being read, queued or answered.
MAX_PENDING_BYTES = 64 << 20
