"""How the sampler holds a model's noise: in blocks that are each preconditioned by themselves.

A block is an array of shape (particles, outputs, width). Block 0, the *joint* block, has one
output, and holds every variable with a gradient that is in no other. Each further block is a weight
matrix. The variables that are left have no gradient, and are called *flat*.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pacjax.tracing.matrices import Matrix
from pacjax.tracing.program import Operands


class Block(NamedTuple):
    num_outputs: int
    width: int
    matrix: Matrix | None = None
    """None for the joint block."""
    folded: bool = False
    """Whether it is a first layer held along the principal axes of its inputs.

    Those axes are applied to the rows once, so that no move has to rotate the weights. They are no
    more than the rows, and what a matrix has across them changes no score.
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrangement:
    blocks: tuple[Block, ...] = dataclasses.field(metadata={"static": True})
    num_flat: int = dataclasses.field(default=0, metadata={"static": True})
    order: Any = None
    """For each variable outside the matrices, its place among the joint and then the flat ones.

    None if they are in that order already.
    """
    inputs: tuple[tuple[Any, Any], ...] = ()
    """For each folded block, its layer's inputs along those axes, and their transpose."""

    @classmethod
    def whole(cls, num_noise: int) -> "Arrangement":
        """With every variable in the joint block."""
        return cls((Block(1, num_noise),))

    @property
    def widths(self) -> list[int]:
        return [block.width for block in self.blocks]

    @property
    def num_smooth(self) -> int:
        """The coordinates that Hamiltonian moves change."""
        return sum(block.num_outputs * block.width for block in self.blocks)

    def by_block(self, values: Any) -> tuple[Any, ...]:
        """Split a last axis that has an entry for each column of each block."""
        ends = np.cumsum(self.widths)
        spans = zip(ends - self.widths, ends, strict=True)
        return tuple(values[..., start:end] for start, end in spans)

    def unflattened(self, values: Any) -> tuple[Any, ...]:
        """From (particles, `num_smooth`) to blocks."""
        blocks = []
        start = 0
        for block in self.blocks:
            end = start + block.num_outputs * block.width
            blocks.append(values[:, start:end].reshape(len(values), block.num_outputs, block.width))
            start = end
        return tuple(blocks)

    def pieces(self, blocks: Sequence[Any], flat: Any) -> list[Any]:
        """Of (particles, noise), from NumPy or JAX arrays. Each matrix must have all its inputs."""
        xp = flat.__array_namespace__()
        others = xp.concat([blocks[0][:, 0], flat], axis=1)
        if self.order is not None:
            others = others[:, self.order]
        held = zip(self.blocks, blocks, strict=True)
        matrices = {block.matrix: values for block, values in held if block.matrix}
        pieces = []
        num_placed = 0
        num_others = 0
        for matrix in sorted(matrices):
            between = matrix.start - num_placed
            pieces.append(others[:, num_others : num_others + between])
            pieces.append(matrix.flattened(matrices[matrix]))
            num_placed = matrix.start + matrix.size
            num_others += between
        return [*pieces, others[:, num_others:]]

    def arguments(self, blocks: Sequence[Any], flat: Any) -> tuple[Any, dict[Matrix, Operands]]:
        """The noise and the first layers that `Hypotheses.scores` takes."""
        blocks = list(blocks)
        inputs = iter(self.inputs)
        layers = {}
        for place, block in enumerate(self.blocks):
            if block.matrix and block.folded:
                layers[block.matrix] = Operands(blocks[place], *next(inputs))
                unread = (len(flat), block.num_outputs, block.matrix.num_inputs)
                blocks[place] = jax.numpy.zeros(unread, flat.dtype)
        return self.pieces(blocks, flat), layers
