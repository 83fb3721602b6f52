import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from gmv_graphdb.service import limits
from tests.service import models
from tests.service.harness import JSON_HEADERS, run_server, wait_until

TOKEN = "0123456789abcdef"
REQUEST = {"graphs": {"x": [[0.5], [1.5]]}}


@pytest.fixture(scope="module")
def client():
    with run_server("identity") as client:
        yield client


def open_request(client, headers):
    """Return a socket on which the head of a request has been sent."""
    connection = socket.create_connection(("127.0.0.1", client.port), timeout=30)
    connection.sendall(
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n" + headers
    )
    return connection


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "Invalid JSON"),
        (b'{"graphs": "\xff"}', 400, "Invalid JSON"),
        pytest.param(b'{"graphs":' + b"[" * 1_000_000, 400, "recursion limit", id="deep"),
        (b"[]", 422, "object"),
        ({}, 422, "exactly one"),
        ({"graphs": [], "smiles": []}, 422, "exactly one"),
        ({"graph": []}, 422, "`graph`"),
        ({"smiles": "C"}, 422, "--features"),
        ({"keys": [1]}, 422, "--label"),
        ({"graphs": [], "label": "A"}, 422, "`label`"),
        ({"graphs": [{}] * 1_001}, 413, "1,001 rows"),
        (
            {"graphs": [{"num_nodes": 600_000}, {"node_types": {"a": {"num_nodes": 600_000}}}]},
            413,
            "num_nodes",
        ),
    ],
)
def test_an_invalid_request_is_refused_with_its_cause(client, body, status, message):
    actual_status, response = client.post(body)
    assert actual_status == status
    assert message in response["detail"]


def test_a_large_body_is_refused_before_it_ends(client):
    with open_request(client, b"Content-Length: 99999999999\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with open_request(client, b"Transfer-Encoding: chunked\r\n\r\n") as connection:
        connection.sendall(b"100000\r\n%b\r\n" % (b" " * (1 << 20)) * 17)
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert client.post(iter([b'\xef\xbb\xbf{"graphs"', b": []}"])) == (200, {"results": []})


def test_endless_headers_close_the_connection(client):
    with open_request(client, b"X-Padding: ") as connection, suppress(ConnectionError):
        connection.sendall(b"a" * (1 << 20))
        assert connection.recv(12) in (b"HTTP/1.1 400", b"")


def test_unfinished_bodies_time_out_and_release_their_budget(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PENDING_BYTES", 100)
    monkeypatch.setattr(limits, "BODY_TIMEOUT_SECONDS", 1)
    with open_request(client, b"Content-Length: 99\r\n\r\n" + b" " * 90) as connection:
        wait_until(lambda: client.post(REQUEST)[0] == 503)
        assert connection.recv(12) == b"HTTP/1.1 408"
    assert client.post(REQUEST)[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "LocalHost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Content-Type": "Application/JSON; charset=utf-8"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example:8000"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Encoding": "gzip"}, 415),
    ],
)
def test_without_a_token_other_sites_are_refused(client, headers, status):
    assert client.post(REQUEST, JSON_HEADERS | headers)[0] == status
    assert client.send_request("GET", "/metrics", headers=headers)[0] == (403 if status == 403 else 200)


def test_a_token_protects_predictions_and_metrics():
    with run_server("identity", token=TOKEN) as client:
        for authorization in ("", "Bearer", f"Basic {TOKEN}", f"Bearer {TOKEN}0", "Bearer é", TOKEN):
            headers = JSON_HEADERS | {"Authorization": authorization}
            assert client.post(REQUEST, headers)[0] == 401
            assert client.send_request("GET", "/metrics", headers=headers)[0] == 401
        headers = JSON_HEADERS | {"Authorization": f"bearer {TOKEN}", "Host": "scores.example"}
        assert client.post(REQUEST, headers)[0] == 200
        assert client.send_request("GET", "/health")[0] == 200
        assert "HTTPBearer" in client.send_request("GET", "/openapi.json")[1]["components"]["securitySchemes"]


def test_health_and_the_openapi_page(client):
    assert client.send_request("GET", "/health") == (200, {"status": "ok", "neo4j": "unused"})
    assert "swagger-ui" in client.send_request("GET", "/docs")[1]
    assert client.send_request("GET", "/predict")[0] == 405
    schemas = client.send_request("GET", "/openapi.json")[1]["components"]["schemas"]
    assert set(schemas["Result"]["required"]) == set(client.predict(**REQUEST)[0])
    assert {"type": "array", "items": {"type": "string"}} in schemas["PredictRequest"]["properties"][
        "smiles"
    ]["anyOf"]


def test_waiting_requests_share_a_batch_and_a_full_queue_answers_at_once():
    with run_server("blocking", queue_size=3) as client, ThreadPoolExecutor(4) as executor:
        try:
            futures = []
            for number in range(4):
                futures.append(executor.submit(client.predict, graphs={"x": [[number + 0.5], [0.5]]}))
                assert models.entered.wait(60)
            wait_until(lambda: client.read_metric("gmv_queued_rows") == 3)
            assert client.post(REQUEST) == (503, {"detail": "The queue is full. Retry later."})
        finally:
            models.release.set()
        assert [future.result()[0]["output"][0] for future in futures] == [[0.5], [1.5], [2.5], [3.5]]
        assert client.read_metric("gmv_batch_rows_count") == 2
        assert client.read_metric("gmv_requests_total", status="200") == 4
        assert client.read_metric("gmv_requests_total", status="503") == 1
