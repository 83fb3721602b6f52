"""Learn what processes usually do, keep past recordings in Neo4j, then rank the processes of a new one.

    python examples/provenance.py sysmon_events.csv.gz

The log has the columns graph, source, source_type, relation, target and target_type. The model predicts from
a node's neighbourhood which relations it has; a high loss marks an anomalous node.
"""

import argparse
from collections import Counter

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import scatter

import gmv_graphdb as gmv

TYPES = ["process", "file", "module", "registry", "socket", "pipe", "dns", "*"]
RELATIONS = ["spawn", "inject", "access", "load", "connect", "create_file", "set_registry", "dns_query", "*"]


def compute_anomaly_scores(logits, graph):
    has_relation = scatter(graph.edge_attr, graph.edge_index[0], dim_size=graph.num_nodes, reduce="max")
    return binary_cross_entropy_with_logits(logits, has_relation, reduction="none").sum(dim=1)


def call_model(model, data):
    return model(data.x, data.edge_index)


def train_model(graphs, epochs):
    torch.manual_seed(0)
    model = GraphSAGE(len(TYPES), hidden_channels=32, num_layers=2, out_channels=len(RELATIONS))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for batch in DataLoader(graphs, batch_size=4, shuffle=True):
            optimiser.zero_grad()
            compute_anomaly_scores(call_model(model, batch), batch).mean().backward()
            optimiser.step()
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log")
    parser.add_argument("--past", type=int, default=20, help="how many recordings to learn from")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--index", default="provenance-example")
    arguments = parser.parse_args()
    log = gmv.read(
        arguments.log, node_types=TYPES, edge_types=RELATIONS, distinct_edges=True, undirected=True
    )
    *earlier, latest = (record for record in log.records() if record.error is None)
    training_graphs = [record.graph for record in earlier[-arguments.past :]]
    model = train_model(training_graphs, arguments.epochs)

    with gmv.connect() as db:
        index = db.index(arguments.index, model, call=call_model)
        index.add(training_graphs)
        answer = index.predict(latest.graph)
        novelty_depths = index.novelty(latest.graph)
    print(f"Routes for {latest.columns['graph']}:", dict(Counter(answer.route.tolist())))
    scores = compute_anomaly_scores(answer.output, latest.graph)
    node_ids = latest.nodes["node"].to_pylist()
    processes = [node for node in scores.argsort(descending=True).tolist() if latest.graph.x[node, 0]]
    for node in processes[:5]:
        history = (
            f"never seen at depth {novelty_depths[node]}" if novelty_depths[node] >= 0 else "seen before"
        )
        print(f"{scores[node]:6.2f}  {node_ids[node]}  {history}")


if __name__ == "__main__":
    main()
