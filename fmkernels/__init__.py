"""Fused kernels for flow matching, as drop-in PyTorch ops."""

from fmkernels import discrete, manifolds
from fmkernels._runtime.context import use_backend
from fmkernels.couplings import Coupling, EntropicOT, ExactOT
from fmkernels.couplings.assignment import linear_assignment
from fmkernels.couplings.exact import ot_permutation
from fmkernels.couplings.semi_discrete import SemiDiscreteOT
from fmkernels.couplings.sinkhorn import sinkhorn_plan
from fmkernels.losses import PseudoHuber
from fmkernels.marginal_field import MarginalField
from fmkernels.noise import Noise, noise_like
from fmkernels.one_step.attention import attention, fused_attention
from fmkernels.one_step.mean_flow import TrainingGuidance, mean_flow_loss
from fmkernels.one_step.optimal_flow import optimal_flow_loss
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
from fmkernels.sampling.diffusion import CPS, FlowGRPO, SiTDiffusion
from fmkernels.sampling.fitted import FittedSolver
from fmkernels.sampling.fitting import fit_solver
from fmkernels.sampling.grids import CosineGrid, Grid, KarrasGrid, SwayGrid, UniformGrid
from fmkernels.sampling.guidance import APG, CFG, CFGZeroStar, Guidance, Guided
from fmkernels.sampling.langevin import langevin, langevin_step
from fmkernels.sampling.likelihood import log_likelihood
from fmkernels.sampling.sampler import sample
from fmkernels.sampling.steps import Transition, euler_step, guide, sde_step, sde_transition
from fmkernels.times import (
    Beta,
    LogitNormal,
    Mode,
    Stratified,
    TimeSampler,
    Uniform,
    resolution_shift,
)
from fmkernels.training.interpolation import interpolate, interpolate_with_target
from fmkernels.training.losses import cfm_loss, regression_loss
from fmkernels.training.path_sample import PathSample, sample_path
from fmkernels.weightings import CosMapWeighting, MinSNRWeighting, SD3Weighting, Weighting

__version__ = "0.2.0"

__all__ = [
    "APG",
    "CFG",
    "CPS",
    "Beta",
    "BrownianBridge",
    "CFGZeroStar",
    "ConstantNoise",
    "CosMapWeighting",
    "Cosine",
    "CosineGrid",
    "Coupling",
    "CustomPath",
    "EntropicOT",
    "ExactOT",
    "FittedSolver",
    "FlowGRPO",
    "Grid",
    "Guidance",
    "Guided",
    "KarrasGrid",
    "Linear",
    "LinearVP",
    "LogitNormal",
    "MarginalField",
    "MinSNRWeighting",
    "Mode",
    "Noise",
    "Path",
    "PathSample",
    "Polynomial",
    "PseudoHuber",
    "SD3Weighting",
    "SemiDiscreteOT",
    "SiTDiffusion",
    "Stratified",
    "SwayGrid",
    "TimeSampler",
    "TrainingGuidance",
    "Transition",
    "Uniform",
    "UniformGrid",
    "VariancePreserving",
    "Weighting",
    "attention",
    "cfm_loss",
    "convert",
    "discrete",
    "euler_step",
    "fit_solver",
    "fused_attention",
    "guide",
    "interpolate",
    "interpolate_with_target",
    "langevin",
    "langevin_step",
    "linear_assignment",
    "log_likelihood",
    "manifolds",
    "mean_flow_loss",
    "noise_like",
    "optimal_flow_loss",
    "ot_permutation",
    "regression_loss",
    "resolution_shift",
    "sample",
    "sample_path",
    "sde_step",
    "sde_transition",
    "sinkhorn_plan",
    "use_backend",
]
