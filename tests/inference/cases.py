"""Small graphs and models, and the eager model's outputs on them."""

import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, HeteroConv, SAGEConv, global_add_pool


def make_graph(nodes=12, edges=None, seed=0):
    """Return a random directed graph, with repeated colours, loops, parallel edges and isolated nodes."""
    generator = torch.Generator().manual_seed(seed)
    edges = nodes if edges is None else edges
    return Data(
        x=torch.eye(2).double()[torch.randint(2, (nodes,), generator=generator)],
        edge_index=torch.randint(max(nodes, 1), (2, edges), generator=generator),
    )


def make_graphs(count=6, seed=0):
    return [make_graph(8 + index, seed=100 * seed + index) for index in range(count)]


def make_hetero_graph(seed=0, relations=("knows", "owns", "carries"), edges=6):
    generator = torch.Generator().manual_seed(seed)
    data = HeteroData()
    data["person"].x, data["car"].x = make_graph(6, seed=seed).x, make_graph(4, seed=seed).x
    for edge_type in EDGE_TYPES:
        if edge_type[1] in relations:
            endpoints = [
                torch.randint(data[node_type].num_nodes, (edges,), generator=generator)
                for node_type in edge_type[::2]
            ]
            data[edge_type].edge_index = torch.stack(endpoints)
    return data


EDGE_TYPES = [("person", "knows", "person"), ("person", "owns", "car"), ("car", "carries", "person")]


def make_eval_model(create_model, *arguments, seed=0, **options):
    torch.manual_seed(seed)
    return create_model(*arguments, **options).double().eval()


class NodeModel(torch.nn.Module):
    def __init__(self, conv=SAGEConv, **options):
        super().__init__()
        self.first, self.second = conv(2, 4, **options), conv(4, 4, **options)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


class PooledModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.head = NodeModel(GCNConv), torch.nn.Linear(4, 1)

    def forward(self, x, edge_index, batch):
        return self.head(global_add_pool(self.nodes(x, edge_index), batch))


class HeteroModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = HeteroConv({edge_type: SAGEConv(2, 3) for edge_type in EDGE_TYPES})

    def forward(self, x_dict, edge_index_dict):
        return self.conv(x_dict, edge_index_dict)


@torch.no_grad()
def run_per_graph(model, datas, names=("x", "edge_index")):
    """Run the eager `model` on each of `datas` separately, passing the attributes `names`."""
    batches = [Batch.from_data_list([data]) for data in (datas if isinstance(datas, list) else [datas])]
    return torch.cat([model(*(data[name] for name in names)) if names else model(data) for data in batches])


def run_pooled_per_graph(model, datas):
    return run_per_graph(model, datas, ("x", "edge_index", "batch"))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def get_routes(answer):
    return set(answer.route.tolist())
