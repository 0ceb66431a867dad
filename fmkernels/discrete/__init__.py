"""Flow matching on tokens: mixture paths, fused losses over the vocabulary, and samplers."""

from fmkernels.discrete.draws import categorical
from fmkernels.discrete.logits import Projection
from fmkernels.discrete.losses import loss
from fmkernels.discrete.path_sample import PathSample, sample_path
from fmkernels.discrete.sampler import sample
from fmkernels.discrete.sources import Masked, Uniform

__all__ = [
    "Masked",
    "PathSample",
    "Projection",
    "Uniform",
    "categorical",
    "loss",
    "sample",
    "sample_path",
]
