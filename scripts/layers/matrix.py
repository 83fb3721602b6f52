"""Runs one case of the matrix. A wrong result or a certificate that is too shallow raises."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

import gmv_graphdb as gmv
from gmv_graphdb.compiler.analysis.certificate import TraceAnalysis
from gmv_graphdb.sharing.report import Report
from scripts.layers.checks import assert_certificate_holds, assert_close, certify_model
from scripts.layers.graphs import WIDTH, create_batch


class CaseModel(nn.Module):
    """The layer after an encoder, so that its input is a hidden state."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.is_hetero = case.call, case.hetero
        self.encoder, self.layer = nn.Linear(WIDTH, WIDTH), case.create_layer()
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)  # many start as 0 or 1, which would hide errors
        self.double().eval()

    def forward(self, data):
        if self.is_hetero:
            return self.call(self.layer, {key: self.encoder(x) for key, x in data.x_dict.items()}, data)
        return self.call(self.layer, self.encoder(data.x), data)


@dataclass(frozen=True)
class CaseResult:
    report: Report
    certificate: TraceAnalysis | None  # None if the layer rejects probes

    @property
    def is_fully_shared(self):
        return (
            self.report.shared_calls == self.report.calls and not self.report.stops and self.report.saved > 0
        )


@contextmanager
def _use_default_dtype(dtype):
    """Some layers make tensors without naming a dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@cache
def run_case(case):
    model = CaseModel(case)
    shared = gmv.share(model, 1 << 24, always=True)
    # The second graph meets a warm memo, and the third one that was filled in another dtype.
    for seed, dtype in ((0, torch.float64), (1, torch.float64), (0, torch.float32)):
        data = create_batch(seed, dtype, case.hetero, case.transform)
        model.to(dtype)
        with torch.no_grad(), _use_default_dtype(dtype):
            assert_close(shared(data), model(data))
    data = create_batch(hetero=case.hetero, transform=case.transform)
    try:
        with _use_default_dtype(torch.float64):
            analysis = certify_model(model.double(), data)
    except ValueError:  # it requires sorted edges
        return CaseResult(shared.report(), None)
    if analysis.scope:
        assert_certificate_holds(analysis, model, data)
    return CaseResult(shared.report(), analysis)
