"""Decide which requests may be answered."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from starlette.exceptions import HTTPException

from gmv_graphdb.errors import InvalidInput

MIN_TOKEN_LENGTH = 16
# They hold no data, and neither a browser's address bar nor most health probes can send a token.
_PUBLIC_PATHS = frozenset({"/", "/docs", "/openapi.json", "/health"})
_HOST_PATTERN = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d*)?")


class AccessPolicy:
    """With `token`, requests must present it. Without, they must come from no other web site."""

    def __init__(self, token: str | None) -> None:
        if token is not None and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token):
            raise InvalidInput(
                f"The token must be at least {MIN_TOKEN_LENGTH} ASCII characters, without spaces. "
                "Generate one with: python -c 'import secrets; print(secrets.token_urlsafe())'"
            )
        # Digests have one length, so the comparison's time doesn't reveal the token's length either.
        self._token_digest = None if token is None else hashlib.sha256(token.encode()).digest()

    @property
    def requires_token(self) -> bool:
        return self._token_digest is not None

    def check_request(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Raise an `HTTPException` unless the request is allowed. Header names are in lower case."""
        if self._token_digest is None:
            _check_same_origin(headers)
        elif path not in _PUBLIC_PATHS:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            is_valid = hmac.compare_digest(hashlib.sha256(token.strip()).digest(), self._token_digest)
            if not is_valid or scheme.lower() != b"bearer":
                raise HTTPException(
                    401,
                    "Send the server's token in the header `Authorization: Bearer TOKEN`.",
                    {"www-authenticate": "Bearer"},
                )


def _check_same_origin(headers: Mapping[bytes, bytes]) -> None:
    """Any web page can make a browser send requests to loopback, also under its own name (DNS rebinding)."""
    host = headers.get(b"host", b"localhost").lower()
    if not _is_loopback_host(host):
        raise HTTPException(
            403, "Without a token, `Host` must be localhost or a loopback address. Set GMV_SERVE_TOKEN."
        )
    if b"origin" in headers and headers[b"origin"].lower() != b"http://" + host:
        raise HTTPException(403, "Without a token, other origins are refused. Set GMV_SERVE_TOKEN.")


@lru_cache(maxsize=16)
def _is_loopback_host(host: bytes) -> bool:
    match = _HOST_PATTERN.fullmatch(host)
    if match is None:
        return False
    name = (match[1] or match[2]).decode("latin-1")
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
