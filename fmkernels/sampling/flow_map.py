"""Steps of a model that predicts the mean velocity to a second time, as MeanFlow trains it."""

from dataclasses import dataclass

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._forms.lowering import Stored
from fmkernels._kernels.elementwise import store
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import constant_type
from fmkernels.sampling.adaptive import Control
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.parts import first_part
from fmkernels.sampling.stages import Caller, Memory, Stages, Step


@constant_type
@dataclass(frozen=True)
class Jump:
    """x + (s − t) u. A mean velocity has no poles, so the model is called at t itself."""

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        return step.times()[0]

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State, Memory, bool]:
        start, end = step.times()
        form = cf.plus(cf.plus((), end - start, prediction.to("velocity")), 1.0, [(1.0, x)])
        return field.write(x, form, not step.last)[0], (), True


class FlowMap(Stages):
    def __init__(self, caller: Caller, control: Control, like: Tensor) -> None:
        if caller.field.predict != "velocity" or caller.field.uses_schedule:
            raise ValueError(
                'method "flow_map" needs "velocity" as predict and as guidance\'s space'
            )
        super().__init__(caller, Jump())

    def step(self, state: State, step: Step, following: Step | None) -> State:
        self.caller.later_arguments = (_end_time(step.end, first_part(state[0])),)
        return super().step(state, step, following)


@planned
def _end_time(end: float | Tensor, x: Tensor) -> Tensor:
    return store(x, Stored(cf.coefficient_of(end), arithmetic_dtype(x.dtype), x.shape[:1]))[0]
