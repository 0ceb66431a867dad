"""diffusers' flow matching schedulers with fused steps. Grids and settings are inherited."""

from diffusers import SchedulerMixin

from fmkernels.integrations.diffusers.euler import FlowMatchEulerDiscreteScheduler

# A pipeline that 0.1.0 saved names this module, and looks for the base class in it too.
__all__ = ["FlowMatchEulerDiscreteScheduler", "SchedulerMixin"]
