"""A server without this package: `WEIGHTS=gine.pt uvicorn scripts.benchmark.baseline_server:app`."""

import os

import torch
from fastapi import FastAPI
from pydantic import BaseModel
from torch_geometric.data import Batch
from torch_geometric.utils import from_smiles

from scripts.benchmark.models import GINE

model = GINE()
model.load_state_dict(torch.load(os.environ["WEIGHTS"]))
model.eval()
app = FastAPI()


class Request(BaseModel):
    smiles: list[str]


class Result(BaseModel):
    output: list[float]


class Response(BaseModel):
    results: list[Result]


# `async`, so that it runs on the event loop: a pool of threads would only contend for the GIL.
@app.post("/predict")
async def predict(request: Request) -> Response:
    batch = Batch.from_data_list([from_smiles(smiles) for smiles in request.smiles])
    with torch.inference_mode():
        outputs = model(batch.x, batch.edge_index, batch.edge_attr, batch.batch)
    return Response(results=[Result(output=output) for output in outputs.tolist()])
