"""An interrupt at any line of a shared call changes no later result, and no global state of torch."""

import random

import pytest
import torch
from torch_geometric.nn import GraphSAGE

import gmv_graphdb as gmv
from tests.faults.interrupts import run_with_interrupt


@pytest.mark.parametrize("earlier_call_count", [0, 1, 4], ids=["traced", "tracked", "replayed"])
@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_results_after_an_interrupt_equal_the_eager_ones(earlier_call_count, is_grad_enabled):
    torch.manual_seed(0)
    model = GraphSAGE(3, 8, 2).double().eval()
    graphs = [
        (torch.eye(3).double()[torch.randint(3, (n,))], torch.randint(n, (2, 2 * n))) for n in range(40, 46)
    ]

    def prepare_model():
        shared = gmv.share(model, memory=30_000, always=True)  # small enough for evictions
        for graph in graphs[:earlier_call_count]:
            shared(*graph)
        return shared

    with torch.set_grad_enabled(is_grad_enabled):
        for shared in prepare_model(), prepare_model():
            line_count = run_with_interrupt(lambda shared=shared: shared(*graphs[4]))
        for interrupt_at in random.Random(0).sample(range(1, line_count), 25):
            shared = prepare_model()
            run_with_interrupt(lambda shared=shared: shared(*graphs[4]), interrupt_at)
            assert (torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack()) == (is_grad_enabled, 0)
            for graph in graphs[4:]:
                actual, expected = shared(*graph), model(*graph)
                torch.testing.assert_close(actual, expected)
                assert actual.requires_grad == expected.requires_grad == is_grad_enabled
