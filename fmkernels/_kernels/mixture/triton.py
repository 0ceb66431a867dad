"""Binds the toss to its Triton kernel."""

from collections.abc import Sequence

from torch import Tensor

from fmkernels._kernels.mixture.cpu import walk_of
from fmkernels._kernels.mixture.kernel_jit import mixture
from fmkernels._kernels.mixture.reference import MixtureProgram, tokens_per_seed
from fmkernels._runtime.kernel import Launch

_TILE = 256


def bind(program: MixtureProgram, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    walk, per_seed = walk_of(program, operands, outputs), tokens_per_seed(*operands[:2])
    return walk.on_triton(mixture, _TILE, per_seed, "qq", program.source)
