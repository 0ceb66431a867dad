"""Chooses the route to a data set's posterior mean; `fmkernels.backends.posterior` defines it."""

import torch
from torch import Tensor

from fmkernels.backends import default_backend, posterior, selection
from fmkernels.ops.opaque import opaque_op
from fmkernels.ops.routing import is_transformed, needs_gradient


class PointSet:
    """Holds `[N, d]` float32 or float64 points in the form that their fastest route reads."""

    def __init__(self, points: Tensor) -> None:
        self.dims = points.shape[1]
        self.attends = self.dims > posterior.MOST_KERNEL_DIMS
        self.stored = posterior.attention_keys(points) if self.attends else points.contiguous()

    def posterior(self, queries: Tensor, with_mass: bool) -> Tensor:
        """The result for float64 `queries`. Its last column may be missing unless `with_mass`."""
        backend = selection.name or default_backend(queries.device)
        differentiated = needs_gradient([queries])
        with torch.autocast(queries.device.type, enabled=False):
            if is_transformed():
                return posterior.by_products(self.stored[:, : self.dims], queries)
            if differentiated or backend == "reference" or (self.attends and with_mass):
                return posterior.by_products(self.stored[:, : self.dims], queries, differentiated)
            if self.attends:
                return _by_attention(self.stored, queries)
            return _by_kernel(self.stored, queries, backend)


_by_kernel = opaque_op(
    "posterior",
    lambda points, queries, backend: queries.new_empty(queries.shape[0], points.shape[1] + 1),
)(posterior.by_kernel)
_by_attention = opaque_op(
    "posterior_by_attention",
    lambda keys, queries: queries.new_empty(queries.shape[0], queries.shape[1] // 2),
)(posterior.by_attention)
