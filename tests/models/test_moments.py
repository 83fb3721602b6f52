import networkx as nx
import pytest
import torch
from torch_geometric.utils import from_networkx, to_dense_adj

import gmv_graphdb as gmv
from gmv_graphdb.models import MomentGNN
from gmv_graphdb.transforms import ClosedWalks

CYCLES = [
    nx.cycle_graph(3),
    nx.cycle_graph(4),
    nx.cycle_graph(6),
    nx.disjoint_union(*[nx.cycle_graph(3)] * 2),
]


def make_unit_feature_graph(graph):
    data = from_networkx(graph)
    data.x = torch.ones(len(graph), 1)
    return data


def test_summed_moments_separate_all_four_cycle_graphs():
    torch.manual_seed(0)
    graphs, model = [make_unit_feature_graph(cycle) for cycle in CYCLES], MomentGNN(3, dimension=8192)
    pooled = [model(graph.x, graph.edge_index).sum(dim=0).round().tolist() for graph in graphs]
    assert pooled == [[3, 0, 6, 6], [4, 0, 8, 0], [6, 0, 12, 0], [6, 0, 12, 12]]


def test_the_estimate_converges_to_the_exact_counts():
    torch.manual_seed(0)
    graph = make_unit_feature_graph(nx.gnm_random_graph(40, 100, seed=0, directed=True))
    exact = ClosedWalks(5)(graph).x
    powers = [to_dense_adj(graph.edge_index, max_num_nodes=40)[0].matrix_power(k) for k in range(1, 6)]
    # Each walk that ends elsewhere adds noise, whose variance falls with the dimension.
    noise = sum(power.fill_diagonal_(0).square().sum() for power in powers)
    for dimension in (30, 1000, 30_000):
        error = (MomentGNN(5, dimension)(graph.x, graph.edge_index) - exact).norm()
        assert float(error) == pytest.approx(float(noise / dimension) ** 0.5, rel=0.35)


@pytest.mark.filterwarnings("ignore")
def test_an_index_never_serves_sampled_outputs(db, index_name):
    index, graph = db.index(index_name, MomentGNN(3, dimension=16).eval()), make_unit_feature_graph(CYCLES[2])
    first, second = (index.predict(graph, remember=True) for _ in range(2))
    assert set(first.route) == set(second.route) == {"fallback"}
    assert not torch.equal(first.output, second.output)


def test_a_dimension_of_zero_is_refused():
    with pytest.raises(gmv.Error, match="dimension"):
        MomentGNN(3, 0)
