"""Fused kernels for flow matching, as drop-in PyTorch ops."""

from fmkernels.backends import use_backend
from fmkernels.interpolation import interpolate, interpolate_with_target
from fmkernels.losses import PseudoHuber, cfm_loss, regression_loss
from fmkernels.noise import Noise, noise_like
from fmkernels.path_sample import PathSample, sample_path
from fmkernels.paths import (
    BrownianBridge,
    ConstantNoise,
    Cosine,
    CustomPath,
    Linear,
    LinearVP,
    Path,
    Polynomial,
    VariancePreserving,
)
from fmkernels.predictions import convert
from fmkernels.steps import euler_step
from fmkernels.times import (
    Beta,
    LogitNormal,
    Mode,
    Stratified,
    TimeSampler,
    Uniform,
    resolution_shift,
)
from fmkernels.weightings import CosMapWeighting, MinSNRWeighting, SD3Weighting, Weighting

__version__ = "0.1.0"
