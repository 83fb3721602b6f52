"""Print what `index.novelty` finds in one provenance recording, with all the others stored as views."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv

import gmv_graphdb as gmv
from scripts.benchmark import datasets
from scripts.benchmark.harness import scale_count

HELD_OUT_RECORDING = "psh_mavinject_dll_notepad"


class RelationEncoder(nn.Module):
    """Defines what a colour covers, two rounds of node types and relations. Its weights do not matter."""

    def __init__(self, type_count: int, relation_count: int) -> None:
        super().__init__()
        self.nodes = nn.Embedding(type_count, 8)
        self.edges = nn.Embedding(2 * relation_count, 8)
        self.convs = nn.ModuleList(GINEConv(nn.Linear(8, 8)) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        h = self.nodes(x)
        for conv in self.convs:
            h = conv(h, edge_index, self.edges(edge_attr))
        return h


def build_graph(events: pd.DataFrame, relations: pd.Index) -> Data:
    """Return a graph with an edge in each direction for each of `events`, with a code for each direction."""
    endpoints, ids = pd.factorize(pd.concat([events["source"], events["target"]]))
    node_types = np.empty(len(ids), np.int64)
    node_types[endpoints] = pd.Index(datasets.PROVENANCE_TYPES).get_indexer(
        [*events["source_type"], *events["target_type"]]
    )
    edge_index = torch.tensor(endpoints.reshape(2, -1))
    codes = torch.tensor(relations.get_indexer(events["relation"]))
    return Data(
        torch.from_numpy(node_types),
        torch.cat([edge_index, edge_index.flip(0)], dim=1),
        torch.cat([codes, codes + len(relations)]),
        node_id=list(ids),
    )


def print_novelty(db: gmv.Database) -> None:
    events = datasets.load_distinct_events()
    relations = pd.Index(sorted(events["relation"].unique()))
    recordings = dict(list(events.groupby("graph")))
    held_out = recordings.pop(HELD_OUT_RECORDING)
    stored = list(recordings.values())[: scale_count(len(recordings))]
    model = RelationEncoder(len(datasets.PROVENANCE_TYPES), len(relations)).eval()
    db.index("normal", model).add(build_graph(recording, relations) for recording in stored)

    graph = build_graph(held_out, relations)
    rounds = db.index("normal").novelty(graph).numpy()
    print(f"Novelty of {HELD_OUT_RECORDING} against {len(stored)} recordings:")
    node_types = np.array(datasets.PROVENANCE_TYPES)[graph.x.numpy()]
    print(pd.crosstab(node_types, rounds, rownames=["nodes"], colnames=["first new round"], margins=True))
    for node in np.flatnonzero(rounds == rounds.min()):
        outgoing, incoming = (
            held_out["relation"][held_out[column] == graph.node_id[node]].value_counts().to_dict()
            for column in ("source", "target")
        )
        print(f"  round {rounds[node]}: {node_types[node]}, outgoing {outgoing}, incoming {incoming}")
