"""Scoring without this package: `python baseline_script.py INPUT WEIGHTS OUTPUT BATCH_SIZE`."""

import sys

import pandas as pd
import torch
from models import GINE
from torch_geometric.loader import DataLoader
from torch_geometric.utils import from_smiles

source, weights, output, batch_size = sys.argv[1:]
model = GINE()
model.load_state_dict(torch.load(weights))
model.eval()
table = pd.read_csv(source, names=["smiles"])
loader = DataLoader([from_smiles(smiles) for smiles in table["smiles"]], batch_size=int(batch_size))
with torch.inference_mode():
    scores = [model(batch.x, batch.edge_index, batch.edge_attr, batch.batch) for batch in loader]
table["output"] = torch.cat(scores).squeeze(1).numpy()
table.to_csv(output, index=False)
