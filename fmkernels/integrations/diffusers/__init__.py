"""diffusers' flow matching schedulers with fused steps. Grids and settings are inherited."""

from diffusers import SchedulerMixin

from fmkernels.integrations.diffusers.dpm_solver import DPMSolverMultistepScheduler
from fmkernels.integrations.diffusers.euler import FlowMatchEulerDiscreteScheduler
from fmkernels.integrations.diffusers.fitted import FittedScheduler
from fmkernels.integrations.diffusers.fusing import fuse
from fmkernels.integrations.diffusers.unipc import UniPCMultistepScheduler

__all__ = [
    "DPMSolverMultistepScheduler",
    "FittedScheduler",
    "FlowMatchEulerDiscreteScheduler",
    # A pipeline that 0.1.0 saved names this module, and looks for the base class in it too.
    "SchedulerMixin",
    "UniPCMultistepScheduler",
    "fuse",
]
