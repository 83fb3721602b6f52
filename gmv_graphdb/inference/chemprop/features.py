"""Expand the raw atom and bond properties of `--features chemprop` to chemprop's multi-hot vectors.

Doing this in the model keeps graphs small and the same for every featuriser mode, and lets shared execution
expand each distinct atom once.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from rdkit.Chem import BondType, HybridizationType
from torch import Tensor
from torch.nn import Embedding, Module, ModuleDict

# The columns of `x`, and of `edge_attr`. Each is a value modulo 256, except the mass in microdaltons.
_ELEMENT, _CHIRALITY, _DEGREE, _CHARGE, _HYDROGENS, _HYBRIDISATION, _AROMATIC, _MASS = range(8)
_BOND_TYPE, _STEREO, _CONJUGATED, _IN_RING = range(4)
_VALUE_COUNT = 256
_MASS_SCALE = 1e-8  # chemprop's feature is a hundredth of the mass in daltons.


class Block(NamedTuple):
    """A bit for each of `values` of one `column`. With `has_other`, a last bit covers all the rest."""

    column: int
    values: Sequence[int]
    has_other: bool = True


class FeatureMode(NamedTuple):
    """One value of chemprop's `--multi-hot-atom-featurizer-mode`."""

    atom_blocks: list[Block]
    bond_blocks: list[Block]


class MultiHotEncoder(Module):
    """Concatenates the bits of `blocks`."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.columns = [block.column for block in blocks]
        self.tables = ModuleDict({str(index): _build_table(block) for index, block in enumerate(blocks)})

    def forward(self, codes: Tensor) -> Tensor:
        """Look up the encoding of each selected column of `codes`, and concatenate them."""
        tables = zip(self.columns, self.tables.values(), strict=True)
        return torch.cat([table(codes[:, column]) for column, table in tables], dim=1)


class FeatureEncoder(Module):
    """Returns chemprop's matrices `V` and `E`."""

    def __init__(self, mode: FeatureMode) -> None:
        super().__init__()
        self.atom_encoder = MultiHotEncoder(mode.atom_blocks)
        self.bond_encoder = MultiHotEncoder(mode.bond_blocks)

    def forward(self, x: Tensor, edge_attr: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the codes `x` and `edge_attr` to chemprop's atom and bond features."""
        mass = x[:, _MASS:].float() * _MASS_SCALE
        return torch.cat([self.atom_encoder(x), mass], dim=1), self.bond_encoder(edge_attr)


def find_feature_mode(atom_width: int, bond_width: int) -> FeatureMode | None:
    """Return the mode whose vectors have these widths. No two modes have the same."""
    for mode in FEATURE_MODES.values():
        if (_count_bits(mode.atom_blocks) + 1, _count_bits(mode.bond_blocks)) == (atom_width, bond_width):
            return mode
    return None


def _count_bits(blocks: Iterable[Block]) -> int:
    return sum(len(block.values) + block.has_other for block in blocks)


def _build_table(block: Block) -> Embedding:
    bit_count = len(block.values)
    bits = torch.full((_VALUE_COUNT,), bit_count)
    bits[[int(value) for value in block.values]] = torch.arange(bit_count)
    return Embedding.from_pretrained(torch.eye(bit_count + 1)[bits, : _count_bits([block])].contiguous())


def _create_mode(elements: Sequence[int], hybridisations: str) -> FeatureMode:
    atom_blocks = [
        Block(_ELEMENT, elements),
        Block(_DEGREE, range(6)),
        Block(_CHARGE, (-1, -2, 1, 2, 0)),
        Block(_CHIRALITY, range(4)),
        Block(_HYDROGENS, range(5)),
        Block(_HYBRIDISATION, [HybridizationType.names[name] for name in hybridisations.split()]),
        Block(_AROMATIC, [1], has_other=False),
    ]
    bond_types = [BondType.SINGLE, BondType.DOUBLE, BondType.TRIPLE, BondType.AROMATIC]
    bond_blocks = [
        _NULL_BOND,
        Block(_BOND_TYPE, bond_types, has_other=False),
        Block(_CONJUGATED, [1], has_other=False),
        _RING_BOND,
        Block(_STEREO, range(6)),
    ]
    return FeatureMode(atom_blocks, bond_blocks)


_COMMON_ELEMENTS = [*range(1, 37), 53]
_NULL_BOND = Block(_IN_RING, [2], has_other=False)  # chemprop's bit for a missing bond, which is never set.
_RING_BOND = Block(_IN_RING, [1], has_other=False)
FEATURE_MODES = {
    "v1": _create_mode(range(1, 101), "SP SP2 SP3 SP3D SP3D2"),
    "v2": _create_mode(_COMMON_ELEMENTS, "S SP SP2 SP2D SP3 SP3D SP3D2"),
    "organic": _create_mode([1, 5, 6, 7, 8, 9, 14, 15, 16, 17, 35, 53], "S SP SP2 SP3"),
    "rigr": FeatureMode(
        [Block(_ELEMENT, _COMMON_ELEMENTS), Block(_DEGREE, range(6)), Block(_HYDROGENS, range(5))],
        [_NULL_BOND, _RING_BOND],
    ),
}
