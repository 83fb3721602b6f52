"""Draw the pictures of docs/blind-spots.md. Nodes that no model distinguishes have one colour."""

from pathlib import Path

import matplotlib
import networkx as nx
import numpy as np
from matplotlib.figure import Figure
from rdkit import Chem
from rdkit.Chem import rdDepictor
from torch_geometric.utils import from_networkx

import gmv_graphdb as gmv
from gmv_graphdb.transforms import AnchorDistances, ClosedWalks

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "docs" / "pictures"
PALETTE = ["#9ecae9", "#ffbf79", "#88d27a", "#ff9d98", "#d6a5c9", "#f2cf5b", "#d9d9d9"]


def make_ring_layout(size, shift=0.0, radius=1.0):
    angles = np.pi / 2 + 2 * np.pi * np.arange(size) / size
    return np.stack([shift + radius * np.cos(angles), radius * np.sin(angles)], axis=1)


def parse_molecule(smiles):
    parsed = Chem.MolFromSmiles(smiles)
    rdDepictor.Compute2DCoords(parsed)
    return nx.from_numpy_array(
        Chem.GetAdjacencyMatrix(parsed), edge_attr=None
    ), parsed.GetConformer().GetPositions()[:, :2]


def draw_figure(name, drawings, transform, caption, size):
    """Save `drawings` as `name`.png, above the same graphs labelled with `transform`'s last column."""
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(2, len(drawings), squeeze=False, sharex=True, sharey=True)
    original = [from_networkx(graph) for graph, _ in drawings.values()]
    for row, graphs, row_label in zip(
        grid, (original, list(map(transform, original))), ("as given", caption), strict=True
    ):
        spots = gmv.blind_spots(graphs, level="node")
        representatives = np.arange(spots.count)
        for group in spots.groups:
            representatives[group] = group[0]
        colours = iter(np.unique(representatives, return_inverse=True)[1])
        for axes, (title, (graph, positions)), data in zip(row, drawings.items(), graphs, strict=True):
            labels = {} if data.x is None else dict(enumerate(data.x[:, -1].long().tolist()))
            fill_colours = [PALETTE[next(colours)] for _ in graph]
            nx.draw_networkx(
                graph,
                dict(enumerate(positions)),
                ax=axes,
                labels=labels,
                node_color=fill_colours,
                font_size=9,
            )
            axes.set(aspect="equal", frame_on=False, title=title if graphs is original else "")
            axes.margins(0.15)
        row[0].set_ylabel(row_label, rotation=0, ha="right", va="center")
    if len(drawings) == 1:
        grid[0, 0].set_ylim(-0.4, 0.4)
    figure.savefig(OUTPUT_DIRECTORY / f"{name}.png", dpi=90, bbox_inches="tight")


if __name__ == "__main__":
    matplotlib.rcParams["axes.titlesize"] = "medium"
    triangles = nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))
    cycles = {f"C{size}": (nx.cycle_graph(size), make_ring_layout(size)) for size in (3, 4, 6)}
    cycles["two C3"] = (
        triangles,
        np.concatenate([make_ring_layout(3, shift, 0.55) for shift in (-0.95, 0.95)]),
    )
    draw_figure("cycles", cycles, ClosedWalks(3), "closed walks\nof length 3", (9, 3))
    path = {"a path of six": (nx.path_graph(6), np.stack([np.arange(6), np.zeros(6)], axis=1))}
    draw_figure("path", path, AnchorDistances([0]), "distance to\nan anchor", (6, 1.6))
    pair = {"decalin": parse_molecule("C1CCC2CCCCC2C1"), "bicyclopentyl": parse_molecule("C1CCC(C1)C1CCCC1")}
    draw_figure("decalin", pair, ClosedWalks(5), "closed walks\nof length 5", (7, 3.4))
