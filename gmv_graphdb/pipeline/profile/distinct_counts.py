"""Count a sample's distinct neighbourhoods at each depth, and project the counts to more graphs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gmv_graphdb.data.batch import GraphBatch
from gmv_graphdb.data.refinement import iterate_rounds
from gmv_graphdb.data.signature import ModelSignature
from gmv_graphdb.ops.hashing import IndexArray, Keys, deduplicate_keys


@dataclass(frozen=True)
class DistinctCounts:
    """One depth of a sample. A singleton occurs in exactly one graph, and a doubleton in exactly two."""

    node_count: int
    distinct_count: int
    singleton_count: int
    doubleton_count: int

    def project_fraction(self, scale: float = 1.0) -> float:
        """Return the fraction of nodes that are distinct in `scale` times as many graphs of the same kind.

        Distinct neighbourhoods grow as a power of the number of graphs, with a decreasing exponent. The
        Good-Turing counts give the exponent and its slope at the sample's size; its logit is extrapolated
        linearly.
        """
        exponent = self.singleton_count / self.distinct_count
        growth = exponent * np.log(scale)
        if 0 < exponent < 1:
            decline = exponent**2 - (self.singleton_count - 2 * self.doubleton_count) / self.distinct_count
            slope = float(np.clip(decline / (exponent * (1 - exponent)), 1e-3, 1))
            growth = -np.log1p(exponent * (scale**-slope - 1)) / slope
        return float(self.distinct_count * np.exp(growth) / (self.node_count * scale))


def count_distinct(colours: Keys, batch: IndexArray) -> DistinctCounts:
    """Count the distinct `colours`. `batch` has the graph of each node."""
    order = np.argsort(batch, kind="stable")
    batch = batch[order]
    inverse, first_indices = deduplicate_keys(colours[order])
    # A colour is in at most two graphs if each of its nodes is in its first or its last graph.
    first_graphs = batch[first_indices]
    last_graphs = np.zeros(len(first_indices), np.int64)
    np.maximum.at(last_graphs, inverse, batch)
    is_between = (batch != first_graphs[inverse]) & (batch != last_graphs[inverse])
    singleton_count = int((first_graphs == last_graphs).sum())
    frequent_count = int(np.count_nonzero(np.bincount(inverse[is_between])))
    doubleton_count = len(first_indices) - singleton_count - frequent_count
    return DistinctCounts(len(colours), len(first_indices), singleton_count, doubleton_count)


def count_distinct_by_depth(graphs: GraphBatch, signature: ModelSignature) -> list[DistinctCounts]:
    return [count_distinct(colours, graphs.batch) for colours in iterate_rounds(graphs, signature)]


def estimate_work_fraction(depths: Sequence[DistinctCounts], scale: float = 1.0) -> float:
    """Return the fraction of work that sharing leaves of equal layers. Layer r computes depth r."""
    return float(np.mean([depth.project_fraction(scale) for depth in depths[1:] or depths]))
