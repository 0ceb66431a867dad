"""Fields whose state lies on a manifold, for the Runge-Kutta methods."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._kernels.elementwise import combination, combine, evaluate
from fmkernels._runtime.plans import planned
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_choice, check_data_like
from fmkernels.manifolds.base import MANIFOLD_PREDICTIONS, Manifold, check_manifold
from fmkernels.manifolds.spaces import Fused
from fmkernels.paths import Path, convex_schedule
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.guidance import CFG, Guidance
from fmkernels.sampling.methods import FLOW_MAP, Method


class ManifoldField(Field):
    def __init__(
        self,
        manifold: Manifold,
        dtype: torch.dtype,
        path: Path,
        predict: str,
        guidance: Guidance | None,
    ) -> None:
        super().__init__(dtype, path, predict, guidance=guidance)
        self.manifold = manifold

    def _velocity(self, branches: Sequence[Tensor], x: Tensor, t: Coefficient) -> Form:
        """Guided, and yet to be projected."""
        names = ("cond", "uncond") if len(branches) == 2 else ("the model's output",)
        like = ("x", x) if self.predict == "data" else ("a tangent", self.manifold._tangent_like(x))
        for name, branch in zip(names, branches):
            check_data_like(name, branch, *like)
        if self.predict == "data":
            s = self.schedule(t, x)
            branches = [
                self.manifold._toward(x, y, cf.divide(s.alpha_dot, s.beta)) for y in branches
            ]
        flat = Field(self.dtype, self.path, "velocity", guidance=self.guidance)
        return flat.interpret(branches, branches[0], t, []).form

    def _summed(self, form: Form) -> Tensor:
        (gain, first), *others = form
        assert isinstance(first, Tensor)
        if not others and cf.is_zero(gain - 1.0):
            return first
        return combine(first, (form, self.exact_dtype))[0]


@record_type
class TangentField(ManifoldField):
    """Munthe-Kaas's method: a step is taken in the tangent space at its start, and returns by exp.

    It is exact along a geodesic. Stages after the first need the derivative of log.
    """

    def interpret(
        self,
        branches: Sequence[Tensor],
        x: Tensor,
        t: Coefficient,
        running: list[Tensor],
        precise: Tensor | None = None,
    ) -> Prediction:
        return Prediction("velocity", self._velocity(branches, x, t), x, None)

    def origin(self, x: Tensor) -> Form:
        return ()

    def slope(self, prediction: Prediction, start: Tensor | None) -> Form:
        if start is None:  # exp projects it
            return prediction.form
        assert isinstance(self.manifold, Fused)
        velocity = self._summed(prediction.form)
        return [(1.0, self.manifold._pulled_back(start, prediction.x, velocity))]

    def write(
        self,
        lead: Tensor,
        form: Form,
        exact: bool,
        saved: Form | None = None,
        carried: Sequence[Coefficient] = (),
        spent: Tensor | None = None,
    ) -> tuple[State, Tensor | None, tuple[Any, ...]]:
        (share, tangent), kept = form[0], None
        assert isinstance(tangent, Tensor)
        if saved is not None:
            work = combination(tangent, [(saved, self.exact_dtype)])
            (kept,) = evaluate(work._replace(spent=spent))
        if len(form) > 1:
            share, tangent = 1.0, self._summed(form)
        return self.state(self.manifold._stepped(lead, tangent, share)), kept, ()


@record_type
class EmbeddedField(ManifoldField):
    """Steps on the points' own entries, and gives the model their projection.

    That keeps any method's order, and needs nothing of a manifold but its two projections.
    """

    def interpret(
        self,
        branches: Sequence[Tensor],
        x: Tensor,
        t: Coefficient,
        running: list[Tensor],
        precise: Tensor | None = None,
    ) -> Prediction:
        manifold, point = self.manifold, self._point(x)
        tangent = manifold._tangent_part(point, self._summed(self._velocity(branches, point, t)))
        return Prediction("velocity", [(1.0, manifold._embedded(point, tangent))], x, None)

    def write(
        self,
        lead: Tensor,
        form: Form,
        exact: bool,
        saved: Form | None = None,
        carried: Sequence[Coefficient] = (),
        spent: Tensor | None = None,
    ) -> tuple[State, Tensor | None, tuple[Any, ...]]:
        forms = [form] if saved is None else [form, saved]
        moved, *kept = combine(lead, *[(own, self.exact_dtype) for own in forms])
        return self.state(moved), kept[0] if kept else None, ()

    def state(self, exact: Tensor) -> State:
        return super().state(self.manifold.project(exact))

    def _point(self, exact: Tensor) -> Tensor:
        return exact


@record_type
class UnwrappedField(EmbeddedField):
    """For a solver that interpolates between its states, which must not jump across a seam.

    They stay near the manifold by the solver's tolerance.
    """

    def state(self, exact: Tensor) -> State:
        return exact, super().state(exact)[1]

    def _point(self, exact: Tensor) -> Tensor:
        return self.manifold.project(exact)


def on_manifold(
    field: Field, manifold: Manifold | None, x0: Tensor, method: Method
) -> tuple[Field, Tensor, Tensor]:
    """One part of a state: its field, its first point unrounded, and a tensor like its output."""
    if manifold is None:
        return field, x0, x0
    check_on_manifold(manifold, "x0", x0, field.path, field.predict, field.guidance)
    if method.kinds != ("velocity",) or method is FLOW_MAP:
        raise ValueError("on a manifold, method must be a Runge-Kutta method")
    kind: type[ManifoldField] = UnwrappedField if method.is_adaptive else EmbeddedField
    if not method.is_adaptive and (isinstance(manifold, Fused) or method.calls == 1):
        kind = TangentField
    return (
        kind(manifold, field.dtype, field.path, field.predict, field.guidance),
        settled(manifold, "x0", x0, field.exact_dtype),
        x0 if field.predict == "data" else manifold._tangent_like(x0),
    )


def check_on_manifold(
    manifold: Manifold, name: str, x: Tensor, path: Path, predict: str, guidance: Any = None
) -> None:
    check_manifold(manifold, name, x)
    check_choice("on a manifold, predict", predict, MANIFOLD_PREDICTIONS)
    convex_schedule(path, 0.375 if path.takes_numbers else cf.Affine(torch.full((), 0.375)))
    if guidance is not None and (type(guidance) is not CFG or guidance.rescale):
        raise ValueError(f"on a manifold, guidance must be CFG without rescale; got {guidance!r}")


@planned
def settled(manifold: Manifold, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    return manifold._settled(name, x, dtype)
