"""Notices edits in place to tensors that a later call will read, also across `torch.compile`."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from fmkernels import _C
from fmkernels._runtime.torch_private import count_edits, refuse_edit_in_graph


class EditWatch:
    """`blind` lists the tensors whose edits torch does not count; the caller must copy those."""

    __slots__ = ("blind", "counts")

    def __init__(self, *given: Any) -> None:
        self.counts: list[tuple[Tensor, int]] = []
        self.blind: list[Tensor] = []
        compiling = is_compiling()
        for x in given:
            if x is not None and isinstance(x, Tensor):
                if compiling or x.is_inference():
                    self.blind.append(x)
                else:
                    self.counts.append((x, count_edits(x)))

    def check(self, message: str) -> None:
        if not is_compiling():
            edited = self._is_edited()
        elif edited := len(self.counts) > 0:
            for tensor, _ in self.counts:
                refuse_edit_in_graph(tensor, message)
            edited = self._guarded_is_edited
        if edited:
            raise RuntimeError(message)

    def _is_edited(self) -> bool:
        for tensor, count in self.counts:  # noqa: SIM110  (a generator triples the cost)
            if count_edits(tensor) != count:
                return True
        return False

    # Dynamo cannot look into a native property, so it reads it again before each compiled call.
    _guarded_is_edited = property(_C.native_method(_is_edited))
