"""Run the application on a loopback port in a thread of the tests' process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import torch
from prometheus_client.parser import text_string_to_metric_families
from torch_geometric.data import Batch
from torch_geometric.utils import from_smiles

from gmv_graphdb.files.records import ReadOptions
from gmv_graphdb.inference.model_loader import ModelSpec
from gmv_graphdb.service.access import AccessPolicy
from gmv_graphdb.service.assembly import ServiceOptions, open_application
from gmv_graphdb.service.listener import bind_socket, create_server, start_listening

MODELS = "tests.service.models"
JSON_HEADERS = {"Content-Type": "application/json"}
PYG_FEATURES = ReadOptions(features="pyg")


def reject_constant(name):
    raise AssertionError(f"{name} is not valid JSON")


class Client:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send_request(self, method, path, body=None, headers=JSON_HEADERS):
        """Return the status and the body, which is parsed if it is JSON."""
        with self.connect() as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text, parse_constant=reject_constant) if is_json else text

    def post(self, body, headers=JSON_HEADERS):
        return self.send_request("POST", "/predict", body, headers)

    def predict(self, **fields):
        status, body = self.post(fields)
        assert status == 200, body
        return body["results"]

    def read_metric(self, name, **labels):
        families = text_string_to_metric_families(self.send_request("GET", "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


@contextmanager
def run_server(model=None, token=None, **options):
    """Yield a client. `model` is a `ModelSpec`, or a name in `models.py`."""
    spec = ModelSpec(f"{MODELS}:{model}") if isinstance(model, str) else model
    with (
        bind_socket("127.0.0.1", 0, token is not None) as listener,
        open_application(ServiceOptions(spec, **options), AccessPolicy(token)) as application,
    ):
        start_listening(listener)
        client = Client(listener.getsockname()[1])
        server = create_server(application)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


@torch.no_grad()
def run_on_molecule(model, smiles):
    batch = Batch.from_data_list([from_smiles(smiles)])
    return model(batch.x, batch.edge_index, batch.edge_attr, batch.batch)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual, dtype=expected.dtype), expected, rtol=1e-4, atol=1e-5)
