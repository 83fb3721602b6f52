"""Learn solubility from a table of molecules, then score a library with `gmv predict`.

    python examples/solubility.py esol.csv library.smi

ESOL is Delaney's set, from MoleculeNet. For docking scores or any other number, name its column with --label.
"""

import argparse
import csv
import random

import torch
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv, global_add_pool
from torch_geometric.utils.smiles import e_map, x_map

import gmv_graphdb as gmv
from gmv_graphdb.command import main as gmv_command


class Net(nn.Module):
    """An ordinary PyG model, for the features of `from_smiles`."""

    def __init__(self, hidden=64, layers=3):
        super().__init__()
        self.atoms = nn.ModuleList(nn.Embedding(len(values), hidden) for values in x_map.values())
        self.bonds = nn.Embedding(len(e_map["bond_type"]), hidden)
        self.convs = nn.ModuleList(
            GINEConv(nn.Sequential(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()))
            for _ in range(layers)
        )
        self.head = nn.Linear(hidden, 1)

    def forward(self, x, edge_index, edge_attr, batch):
        h = sum(embedding(x[:, column]) for column, embedding in enumerate(self.atoms))
        for conv in self.convs:
            h = conv(h, edge_index, self.bonds(edge_attr[:, 0]))
        return self.head(global_add_pool(h, batch) / 10)


def compute_residuals(model, batch):
    return model(batch.x, batch.edge_index, batch.edge_attr, batch.batch)[:, 0] - batch.y


def train_model(path, label, epochs):
    records = gmv.read(path, features="pyg").records()
    graphs = [
        record.graph.update({"y": float(record.columns[label])}) for record in records if record.error is None
    ]
    random.Random(0).shuffle(graphs)
    held_out = graphs[: len(graphs) // 5]
    training = graphs[len(graphs) // 5 :]
    torch.manual_seed(0)
    model = Net()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for batch in DataLoader(training, batch_size=32, shuffle=True):
            optimiser.zero_grad()
            compute_residuals(model, batch).square().mean().backward()
            optimiser.step()
        schedule.step()
    batch = next(iter(DataLoader(held_out, batch_size=len(held_out))))
    rmse = compute_residuals(model.eval(), batch).square().mean().sqrt()
    print(f"Held-out RMSE {rmse:.2f}, where predicting the mean gives {batch.y.std():.2f}")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("training")
    parser.add_argument("library")
    parser.add_argument("--label", default="measured log solubility in mols per litre")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    torch.save(
        train_model(arguments.training, arguments.label, arguments.epochs).state_dict(), "solubility.pt"
    )

    # In a shell, this is `gmv predict library.smi --features pyg ...`.
    command = ["predict", arguments.library, "--features", "pyg", "--model", f"{__file__}:Net"]
    command += ["--weights", "solubility.pt", "--highest", "100", "-o", "best.csv", "--report", "report.html"]
    gmv_command(command, standalone_mode=False)
    with open("best.csv", newline="", encoding="utf-8") as file:
        print("Highest score:", next(csv.DictReader(file)))


if __name__ == "__main__":
    main()
