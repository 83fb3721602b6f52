"""The ASGI application: access control, `/predict`, and FastAPI for the other routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version

import orjson
from fastapi import Depends, FastAPI, Response
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Gauge, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from gmv_graphdb.service.access import AccessPolicy
from gmv_graphdb.service.batching import Batcher
from gmv_graphdb.service.endpoint import PredictEndpoint
from gmv_graphdb.service.metrics import Metrics
from gmv_graphdb.service.schemas import ErrorResponse, Health, PredictRequest, PredictResponse

_ERROR_DESCRIPTIONS = {
    400: "The body is not valid JSON, or is nested too deeply.",
    401: "The token is missing or wrong.",
    403: "A server without a token refuses other hosts and origins.",
    408: "The body arrived too slowly.",
    413: "The request exceeds a size limit.",
    415: "The content type is not application/json.",
    422: "The body does not follow the schema.",
    503: "The queue is full, or the request needs Neo4j and that is down.",
}


class Application:
    def __init__(
        self, batcher: Batcher, metrics: Metrics, policy: AccessPolicy, get_health: Callable[[], Health]
    ) -> None:
        self._metrics = metrics
        self._policy = policy
        self._endpoint = PredictEndpoint(batcher)
        self._api = _create_api(batcher, metrics, policy, get_health)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        start = time.perf_counter()
        headers = dict(scope["headers"])
        is_predict = scope["path"] == "/predict" and scope["method"] == "POST"
        try:
            self._policy.check_request(scope["path"], headers)
            if not is_predict:
                await self._api(scope, receive, send)
                return
            body = await self._endpoint.answer_request(headers, receive)
        except HTTPException as error:
            status = error.status_code
            await _send_json(send, status, orjson.dumps({"detail": error.detail}), error.headers)
        else:
            status = 200
            await _send_json(send, status, body)
        if is_predict:
            self._metrics.record_request(status, time.perf_counter() - start)


async def _send_json(
    send: Send, status: int, body: bytes, extra_headers: Mapping[str, str] | None = None
) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if extra_headers:
        headers += [(name.encode(), value.encode()) for name, value in extra_headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _create_api(
    batcher: Batcher, metrics: Metrics, policy: AccessPolicy, get_health: Callable[[], Health]
) -> FastAPI:
    @asynccontextmanager
    async def run_batcher(_api: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(batcher.run_batches())
        yield
        task.cancel()

    api = FastAPI(title="gmv serve", version=version("gmv-graphdb"), lifespan=run_batcher, redoc_url=None)
    # This only documents the token. `Application` checks it.
    security = [Depends(HTTPBearer(auto_error=False))] if policy.requires_token else []
    if get_health().neo4j != "unused":
        gauge = Gauge("gmv_neo4j_up", "1 while Neo4j answers.", registry=metrics.registry)
        gauge.set_function(lambda: get_health().neo4j == "up")

    # This only declares the schema. `Application` passes the route's requests to `PredictEndpoint`.
    @api.post(
        "/predict",
        response_model=PredictResponse,
        dependencies=security,
        responses={
            status: {"model": ErrorResponse, "description": description}
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
    )
    async def predict(request: PredictRequest) -> None:
        """Return the model's output for each molecule, graph or key. An invalid one fails only its row."""

    @api.get("/health", responses={503: {"model": Health}})
    async def check_health(response: Response) -> Health:
        """While Neo4j is down, the status is `degraded` with a model, and `unavailable` without."""
        health = get_health()
        response.status_code = 503 if health.status == "unavailable" else 200
        return health

    @api.get("/metrics", response_class=PlainTextResponse, dependencies=security)
    async def export_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/", include_in_schema=False)
    async def redirect_to_docs() -> Response:
        return RedirectResponse("docs")

    return api
