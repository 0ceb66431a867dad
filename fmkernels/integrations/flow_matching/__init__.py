"""Meta's flow_matching under its own names, on the fused ops.

It follows that library's documented behaviour, and neither needs nor contains any of it.
"""

from fmkernels.integrations.flow_matching.discrete import (
    DiscretePathSample,
    MixtureDiscreteEulerSolver,
    MixtureDiscreteProbPath,
    MixturePathGeneralizedKL,
)
from fmkernels.integrations.flow_matching.manifolds import (
    Euclidean,
    FlatTorus,
    Manifold,
    Sphere,
    geodesic,
)
from fmkernels.integrations.flow_matching.paths import (
    AffineProbPath,
    CondOTProbPath,
    PathSample,
    ProbPath,
)
from fmkernels.integrations.flow_matching.riemannian import GeodesicProbPath, RiemannianODESolver
from fmkernels.integrations.flow_matching.schedulers import (
    CondOTScheduler,
    ConvexScheduler,
    CosineScheduler,
    LinearVPScheduler,
    PolynomialConvexScheduler,
    Scheduler,
    SchedulerOutput,
    VPScheduler,
)
from fmkernels.integrations.flow_matching.solver import ODESolver, Solver
from fmkernels.integrations.flow_matching.utils import (
    categorical,
    expand_tensor_like,
    gradient,
    unsqueeze_to_match,
)
from fmkernels.integrations.flow_matching.wrappers import ModelWrapper, ScheduleTransformedModel

__all__ = [
    "AffineProbPath",
    "CondOTProbPath",
    "CondOTScheduler",
    "ConvexScheduler",
    "CosineScheduler",
    "DiscretePathSample",
    "Euclidean",
    "FlatTorus",
    "GeodesicProbPath",
    "LinearVPScheduler",
    "Manifold",
    "MixtureDiscreteEulerSolver",
    "MixtureDiscreteProbPath",
    "MixturePathGeneralizedKL",
    "ModelWrapper",
    "ODESolver",
    "PathSample",
    "PolynomialConvexScheduler",
    "ProbPath",
    "RiemannianODESolver",
    "ScheduleTransformedModel",
    "Scheduler",
    "SchedulerOutput",
    "Solver",
    "Sphere",
    "VPScheduler",
    "categorical",
    "expand_tensor_like",
    "geodesic",
    "gradient",
    "unsqueeze_to_match",
]
