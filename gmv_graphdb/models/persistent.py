"""Persistent Message Passing: a GNN that copies the states it updates, so it can query earlier versions."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing, global_max_pool

from gmv_graphdb.errors import InvalidInput


@dataclass(frozen=True)
class States:
    """All states of a batch of graphs. An entity, which is a node of the input, has one or more."""

    hidden: Tensor
    entity: Tensor  # the row of the input that each state reads
    batch: Tensor
    created_at: Tensor  # the version that created each state
    edge_index: Tensor
    edge_type: Tensor
    lineage: Tensor  # edges from each copy to its predecessor
    entity_count: int
    graph_count: int
    version: int

    def __len__(self) -> int:
        return len(self.entity)

    def repeat(self, times: int) -> "States":
        """Return `times` disjoint copies of the batch, so that several queries can run at once."""

        def repeat_with_offsets(indices: Tensor, size: int) -> Tensor:
            return torch.cat([indices + copy * size for copy in range(times)], dim=-1)

        return States(
            hidden=self.hidden.repeat(times, 1),
            entity=repeat_with_offsets(self.entity, self.entity_count),
            batch=repeat_with_offsets(self.batch, self.graph_count),
            created_at=self.created_at.repeat(times),
            edge_index=repeat_with_offsets(self.edge_index, len(self)),
            edge_type=self.edge_type.repeat(times),
            lineage=repeat_with_offsets(self.lineage, len(self)),
            entity_count=self.entity_count * times,
            graph_count=self.graph_count * times,
            version=self.version,
        )


@dataclass(frozen=True)
class Step:
    """The result of one operation. `persistency` and `latents` have a row for each of `relevant`."""

    output: Tensor
    relevance: Tensor  # a logit for each state
    relevant: Tensor  # indices of the selected states
    persistency: Tensor  # logits
    latents: Tensor


class _Processor(MessagePassing):
    """Rounds of message passing with one set of weights, taking the maximum within each edge type."""

    def __init__(self, channels: int, edge_types: int) -> None:
        super().__init__(aggr="max")
        self.edge_types = edge_types
        self.mix = nn.Linear(edge_types * channels, channels, bias=False)
        self.finish = nn.Sequential(nn.ReLU(), nn.Linear(channels, channels), nn.LayerNorm(channels))

    def forward(self, encoded: Tensor, edge_index: Tensor, edge_type: Tensor, rounds: int) -> Tensor:
        count, channels = encoded.shape
        typed_edge_index = torch.stack([edge_index[0], edge_index[1] * self.edge_types + edge_type])
        latents = self.finish(encoded)
        for _ in range(rounds):
            received = self.propagate(
                typed_edge_index, x=(latents, None), size=(count, count * self.edge_types)
            )
            # The input enters every round, which lets the latents converge on graphs deeper than in training.
            latents = self.finish(encoded + self.mix(received.view(count, self.edge_types * channels)))
        return latents


class PersistentMessagePassing(nn.Module):
    """An encode-process-decode network whose states are copied rather than overwritten.

    `start` creates version 0. Calling the module runs one operation on a version without modifying it, and
    `persist` turns that step into the next version. An operation has `in_channels` features per entity, and
    `selector_channels` more that select the relevant states. The output has `out_channels` per graph.
    """

    def __init__(
        self,
        in_channels: int,
        selector_channels: int,
        out_channels: int,
        *,
        hidden_channels: int = 64,
        relevance_channels: int = 16,
        edge_types: int = 1,
    ) -> None:
        super().__init__()
        self.hidden_channels, self.edge_types = hidden_channels, edge_types
        self.encode_relevance = nn.Linear(selector_channels + 1, relevance_channels)
        self.encode_operation = nn.Linear(in_channels + hidden_channels, hidden_channels)
        self.process_relevance = _Processor(relevance_channels, edge_types + 1)
        self.process_operation = _Processor(hidden_channels, edge_types)
        self.relevance_mask = nn.Linear(relevance_channels, 1)
        self.persistency_mask = nn.Linear(hidden_channels, 1)
        self.decode = nn.Linear(hidden_channels + relevance_channels, out_channels)

    def start(self, x: Tensor, edge_index: Tensor, edge_type: Tensor, batch: Tensor, rounds: int) -> States:
        """Return version 0, with one state per row of `x`, after `rounds` of message passing."""
        encoded = self.encode_operation(torch.cat([x, x.new_zeros(len(x), self.hidden_channels)], dim=1))
        return States(
            hidden=self.process_operation(encoded, edge_index, edge_type, rounds),
            entity=torch.arange(len(x), device=x.device),
            batch=batch,
            created_at=torch.zeros_like(batch),
            edge_index=edge_index,
            edge_type=edge_type,
            lineage=edge_index.new_empty(2, 0),
            entity_count=len(x),
            graph_count=int(batch.max()) + 1,
            version=0,
        )

    def forward(
        self,
        states: States,
        x: Tensor,
        selector: Tensor,
        rounds: int,
        version: Tensor | None = None,
        relevant: Tensor | None = None,
    ) -> Step:
        """Run the operation with features `x` and `selector` on `states`, with `rounds` of message passing.

        `version` is each graph's version (default: the latest). The mask `relevant` replaces the predicted
        one, for teacher forcing.
        """
        if version is None:
            version = states.batch.new_full((states.graph_count,), states.version)
        elif int(version.max()) > states.version or int(version.min()) < 0:
            invalid_version = int(version.max() if version.max() > states.version else version.min())
            raise InvalidInput(
                f"Version {invalid_version} does not exist yet. `version` must be from 0 to {states.version}."
            )

        is_later = (states.created_at > version[states.batch]).to(x.dtype).unsqueeze(1)
        context = self.process_relevance(
            self.encode_relevance(torch.cat([selector[states.entity], is_later], dim=1)),
            torch.cat([states.edge_index, states.lineage], dim=1),
            torch.cat(
                [states.edge_type, states.edge_type.new_full(states.lineage.shape[1:], self.edge_types)]
            ),
            rounds,
        )
        relevance = self.relevance_mask(context).squeeze(1)
        if relevant is None:
            relevant = relevance > 0

        selected = relevant.nonzero().squeeze(1)
        is_selected_edge = relevant[states.edge_index].all(dim=0)
        latents = self.process_operation(
            self.encode_operation(torch.cat([x[states.entity[selected]], states.hidden[selected]], dim=1)),
            (relevant.cumsum(0) - 1)[states.edge_index[:, is_selected_edge]],
            states.edge_type[is_selected_edge],
            rounds if is_selected_edge.any() else 0,
        )
        pooled = global_max_pool(
            torch.cat([latents, context[selected]], dim=1), states.batch[selected], states.graph_count
        )
        return Step(
            self.decode(pooled), relevance, selected, self.persistency_mask(latents).squeeze(1), latents
        )

    @staticmethod
    def persist(states: States, step: Step, persistent: Tensor | None = None) -> States:
        """Return the version after `states`, with a copy of each state that `step` marks persistent.

        The mask `persistent` replaces the predicted one, for teacher forcing. A copy inherits its
        predecessor's edges to the relevant states, or to their copies if they have one.
        """
        rows = _select_newest_per_entity(
            states, step, step.persistency > 0 if persistent is None else persistent
        )
        originals = step.relevant[rows]
        copies = len(states) + torch.arange(len(rows), device=rows.device)
        successor = torch.full_like(states.entity, -1)
        successor[step.relevant] = step.relevant
        successor[originals] = copies
        new_edge_index = successor[states.edge_index]
        is_inherited = (new_edge_index >= 0).all(dim=0) & (new_edge_index >= len(states)).any(dim=0)
        return replace(
            states,
            hidden=torch.cat([states.hidden, step.latents[rows]]),
            entity=torch.cat([states.entity, states.entity[originals]]),
            batch=torch.cat([states.batch, states.batch[originals]]),
            created_at=torch.cat([states.created_at, torch.full_like(originals, states.version + 1)]),
            edge_index=torch.cat([states.edge_index, new_edge_index[:, is_inherited]], dim=1),
            edge_type=torch.cat([states.edge_type, states.edge_type[is_inherited]]),
            lineage=torch.cat([states.lineage, torch.stack([copies, originals])], dim=1),
            version=states.version + 1,
        )

    @staticmethod
    def overwrite(states: States, step: Step, persistent: Tensor | None = None) -> States:
        """Like `persist`, but replace the states with the latents of `step`, as an ordinary MPNN does."""
        rows = step.persistency > 0 if persistent is None else persistent
        hidden = states.hidden.index_copy(0, step.relevant[rows], step.latents[rows])
        return replace(states, hidden=hidden, version=states.version + 1)


def _select_newest_per_entity(states: States, step: Step, persistent: Tensor) -> Tensor:
    """Return the last `persistent` row of `step` for each entity, so that `states` grows linearly."""
    rows = persistent.nonzero().squeeze(1)
    newest = rows.new_full((states.entity_count,), -1)
    newest.scatter_reduce_(0, states.entity[step.relevant[rows]], rows, "amax")
    return newest[newest >= 0]
