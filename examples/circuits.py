"""Learn to find XOR gates in small circuits, then find them in a large one with `gmv.share`.

    python examples/circuits.py --train adder.aig sin.aig i2c.aig --score multiplier.aig

Finding XORs is the first step in recovering adders from a netlist. The files are from the EPFL suite.
"""

import argparse
import time
from collections import defaultdict

import torch
from torch_geometric.data import Batch
from torch_geometric.nn import GraphSAGE

import gmv_graphdb as gmv


def compute_xor_labels(path):
    """Return the mask of XOR gates, `not (a and b) and not (not a and not b)`, in the circuit at `path`."""
    (graph,) = gmv.read(path)
    fanins = defaultdict(set)
    for (source, target), inverted in zip(
        graph.edge_index.T.tolist(), graph.edge_attr[:, 0].tolist(), strict=True
    ):
        fanins[target].add((source, bool(inverted)))
    labels = torch.zeros(graph.num_nodes, dtype=torch.bool)
    for gate in range(graph.num_nodes):
        inverted_fanins = [fanins[source] for source, inverted in fanins[gate] if inverted]
        if len(inverted_fanins) == 2 and len(inverted_fanins[0]) == 2:
            labels[gate] = inverted_fanins[0] == {
                (source, not inverted) for source, inverted in inverted_fanins[1]
            }
    return labels


def train_model(paths, steps):
    batch = Batch.from_data_list(list(gmv.read(paths)))
    labels = torch.cat([compute_xor_labels(path) for path in paths]).float()
    torch.manual_seed(0)
    model = GraphSAGE(batch.num_features, hidden_channels=128, num_layers=3, out_channels=1)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        logits = model(batch.x, batch.edge_index)[:, 0]
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimiser.step()
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--train", nargs="+", required=True)
    parser.add_argument("--score", required=True)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    model = train_model(arguments.train, arguments.steps)

    (record,) = gmv.read(arguments.score).records()
    graph = record.graph
    outputs = {}
    with torch.inference_mode():
        gmv.share(model)(graph.x, graph.edge_index)  # The first call in a process loads compiled code.
        for name, predict in {"eager": model, "shared": gmv.share(model)}.items():
            start = time.perf_counter()
            outputs[name] = predict(graph.x, graph.edge_index)[:, 0]
            print(f"{name}: {graph.num_nodes:,} nodes in {time.perf_counter() - start:.3f} s")
    print(f"Largest difference {(outputs['eager'] - outputs['shared']).abs().max():.1e}")

    predicted = outputs["shared"] > 0
    expected = compute_xor_labels(arguments.score)
    print(f"Found {(predicted & expected).sum()} of {expected.sum()} XORs")
    print(f"False positives: {(predicted & ~expected).sum()}")
    print("The first have the literals", *record.nodes["node"].filter(predicted.numpy())[:5])


if __name__ == "__main__":
    main()
