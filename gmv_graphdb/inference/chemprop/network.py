"""The forward pass of chemprop's `MPNN` on PyG graphs. Submodules are named as in its `state_dict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module, Sequential
from torch.nn.functional import softplus
from torch_geometric.nn import global_add_pool, global_mean_pool
from torch_geometric.utils import scatter

from gmv_graphdb.inference.chemprop.features import FeatureEncoder


class OutputColumn(NamedTuple):
    """The name of one column of the model's result."""

    name: str
    is_prediction: bool = True  # Not an uncertainty or a class probability.
    class_task: str | None = None  # The task, if this is the probability of one of its classes.


class MessagePassing(Module):
    """chemprop's `BondMessagePassing`, or without `is_bond_centred` its `AtomMessagePassing`.

    chemprop reads the reverse edge's state through `rev_edge_index`. Here each edge computes that state too,
    so the input is a plain graph. The last and costliest step needs no reverse states.
    """

    def __init__(
        self, linears: Sequence[Linear], tau: Module, depth: int, is_bond_centred: bool, is_undirected: bool
    ) -> None:
        super().__init__()
        self.W_i, self.W_h, self.W_o = linears
        self.tau = tau
        self.depth = depth
        self.is_bond_centred = is_bond_centred
        self.is_undirected = is_undirected

    def forward(self, atoms: Tensor, bonds: Tensor, edge_index: Tensor) -> Tensor:
        """Return each atom's state, from the features `atoms` and `bonds` on `edge_index`."""
        # Each list has the edge's own entry, then that of its reverse.
        origins = [edge_index[0], edge_index[1]]
        inputs = [atoms[origin] for origin in origins]
        if self.is_bond_centred:
            inputs = [torch.cat([features, bonds], dim=1) for features in inputs]
        initial = [self.W_i(features) for features in inputs]
        states = [self.tau(state) for state in initial]
        for step in range(1, self.depth):
            if self.is_undirected:
                states = [(states[0] + states[1]) / 2] * 2
            sent = states[0] if self.is_bond_centred else torch.cat([states[0], bonds], dim=1)
            incoming = scatter(sent, edge_index[1], dim_size=atoms.size(0))
            updated = []
            for side in (0,) if step == self.depth - 1 else (0, 1):
                message = incoming[origins[side]]
                if self.is_bond_centred:
                    message = message - states[1 - side]
                updated.append(self.tau(initial[side] + self.W_h(message)))
            states = updated
        incoming = scatter(states[0], edge_index[1], dim_size=atoms.size(0))
        return self.tau(self.W_o(torch.cat([atoms, incoming], dim=1)))


class Aggregation(Module):
    """Pools atoms by their mean, by the attention scores of `attention`, or by their sum over `norm`."""

    def __init__(self, is_mean: bool, attention: Linear | None, norm: float) -> None:
        super().__init__()
        self.is_mean = is_mean
        self.W = attention
        self.norm = norm

    def forward(self, states: Tensor, batch: Tensor) -> Tensor:
        """Pool the atom `states` into one row for each graph of `batch`."""
        if self.is_mean:
            return global_mean_pool(states, batch)
        if self.W is None:
            return global_add_pool(states, batch) / self.norm
        weights = self.W(states).exp()
        return global_add_pool(weights * states, batch) / global_add_pool(weights, batch)


class Unscale(Module):
    """Converts standardised targets to their original units."""

    mean: Tensor
    scale: Tensor

    def __init__(self, task_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, task_count))
        self.register_buffer("scale", torch.ones(1, task_count))

    def forward(self, values: Tensor) -> Tensor:
        """Map the standardised `values` back to the scale of the targets."""
        return values * self.scale + self.mean


@dataclass(frozen=True)
class Head:
    """One task type. `compute_outputs` maps the FFN's result to each task's prediction, then uncertainty."""

    compute_outputs: Callable[[Tensor, "Predictor"], Tensor]
    values_per_task: int = 1  # In the FFN's result.
    has_classes: bool = False


class Predictor(Module):
    """chemprop's feed-forward network `ffn`, followed by the output function of `head`."""

    def __init__(self, ffn: Sequential, head: Head, task_count: int, spectral_activation: str | None) -> None:
        super().__init__()
        self.ffn = ffn
        self.output_transform = Unscale(task_count)
        self.compute_outputs = head.compute_outputs
        self.task_count = task_count
        self.spectral_activation = spectral_activation

    def forward(self, fingerprints: Tensor) -> Tensor:
        """Return the outputs for the molecules' `fingerprints`."""
        return self.compute_outputs(self.ffn(fingerprints), self)


class ChempropNetwork(Module):
    """Returns a row for each molecule, with the columns `output_columns`."""

    def __init__(
        self,
        features: FeatureEncoder,
        message_passing: MessagePassing,
        aggregation: Aggregation,
        batch_norm: Module,
        predictor: Predictor,
        output_columns: Sequence[OutputColumn],
    ) -> None:
        super().__init__()
        self.features = features
        self.message_passing = message_passing
        self.agg = aggregation
        self.bn = batch_norm
        self.predictor = predictor
        self.output_columns = tuple(output_columns)

    @property
    def task_type(self) -> str:
        """The name of the predictor's output function."""
        return self.predictor.compute_outputs.__name__

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        """Return the outputs for each graph of `batch`, given by `x`, `edge_index` and `edge_attr`."""
        states = self.message_passing(*self.features(x, edge_attr), edge_index)
        return self.predictor(self.bn(self.agg(states, batch)))


def _compute_regression(values: Tensor, predictor: Predictor) -> Tensor:
    return predictor.output_transform(values)


def _compute_mean_variance(values: Tensor, predictor: Predictor) -> Tensor:
    mean, variance = values.chunk(2, dim=1)
    unscale = predictor.output_transform
    return torch.cat([unscale(mean), softplus(variance) * unscale.scale**2], dim=1)


def _compute_evidential(values: Tensor, predictor: Predictor) -> Tensor:
    mean, evidence, alpha, beta = values.chunk(4, dim=1)
    unscale = predictor.output_transform
    # Adding and subtracting 1 rounds as chemprop does.
    aleatoric = softplus(beta) * unscale.scale**2 / (softplus(alpha) + 1 - 1)
    return torch.cat([unscale(mean), (1 + 1 / softplus(evidence)) * aleatoric], dim=1)


def _compute_quantile(values: Tensor, predictor: Predictor) -> Tensor:
    lower, upper = (predictor.output_transform(bound) for bound in values.chunk(2, dim=1))
    return torch.cat([(lower + upper) / 2, upper - lower], dim=1)


def _compute_binary(values: Tensor, _predictor: Predictor) -> Tensor:
    return values.sigmoid()


def _compute_binary_dirichlet(values: Tensor, predictor: Predictor) -> Tensor:
    alpha = softplus(values).unflatten(1, (predictor.task_count, 2)) + 1
    return torch.cat([alpha[:, :, 1] / alpha.sum(2), 2 / alpha.sum(2)], dim=1)


def _compute_multiclass(values: Tensor, predictor: Predictor) -> Tensor:
    return values.unflatten(1, (predictor.task_count, -1)).softmax(2).flatten(1)


def _compute_multiclass_dirichlet(values: Tensor, predictor: Predictor) -> Tensor:
    alpha = softplus(values).unflatten(1, (predictor.task_count, -1)) + 1
    return (alpha / alpha.sum(2, keepdim=True)).flatten(1)


def _compute_spectrum(values: Tensor, predictor: Predictor) -> Tensor:
    # chemprop applies the activation as the FFN's last layer, and then again.
    spectrum = values.exp().exp() if predictor.spectral_activation == "exp" else softplus(softplus(values))
    return spectrum / spectrum.sum(1, keepdim=True)


HEADS = {
    "RegressionFFN": Head(_compute_regression),
    "MveFFN": Head(_compute_mean_variance, 2),
    "EvidentialFFN": Head(_compute_evidential, 4),
    "QuantileFFN": Head(_compute_quantile, 2),
    "BinaryClassificationFFN": Head(_compute_binary),
    "BinaryDirichletFFN": Head(_compute_binary_dirichlet, 2),
    "MulticlassClassificationFFN": Head(_compute_multiclass, has_classes=True),
    "MulticlassDirichletFFN": Head(_compute_multiclass_dirichlet, has_classes=True),
    "SpectralFFN": Head(_compute_spectrum),
}
