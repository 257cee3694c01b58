"""Records a forward pass as a list of native calls, so that a step is one call from Python.

Call-outs, such as the exchanges between ranks, part the list into several calls.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from ctypes import Array, Structure
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from firstlight.kernels.cpu.library import as_calls


class StrayOperation(Exception):
    """The forward pass computed something in torch, which a tape would not repeat."""


class CallOut(NamedTuple):
    action: Callable[..., None]
    tensors: tuple[Tensor, ...]

    def __call__(self, rows: int) -> None:
        self.action(*(tensor[:rows] for tensor in self.tensors))


class Tape(TorchDispatchMode):
    """Collects calls without running them. It owns all the memory that they point at."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Structure | CallOut] = []
        self._buffers: list[np.ndarray[Any, Any]] = []
        self._unused: defaultdict[int, list[np.ndarray[Any, Any]]] = defaultdict(list)
        self._borrowed: list[object] = []

    def new_output(self, rows: int, width: int) -> Tensor:
        """A buffer returns to the tape when the model drops it, so all layers use the same few."""
        unused = self._unused[rows * width]
        if not unused:
            self._buffers.append(np.empty(rows * width + 16, np.float32))
            unused.append(self._buffers[-1])
        buffer = unused.pop()
        start = -buffer.ctypes.data % 64 // 4
        loan = buffer[start : start + rows * width].reshape(rows, width)
        weakref.finalize(loan, unused.append, buffer)  # torch holds `loan` for as long as any view lives
        return torch.from_numpy(loan)

    def keep(self, thing: object) -> None:
        """Keeps alive what a call points at, unless it is a tensor of the tape's own."""
        if not isinstance(thing, Tensor) or self._buffer_of(thing) is None:
            self._borrowed.append(thing)

    def call_out(self, action: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        self.operations.append(CallOut(action, tuple(map(self._without_loan, tensors))))

    def include(self, other: "Tape") -> None:
        self.operations += other.operations
        self._borrowed.append(other)

    def segments(self) -> "list[Array[Structure] | CallOut]":
        """The call-outs, and between them the native calls that can be made at once."""
        segments: list[Array[Structure] | CallOut] = []
        native: list[Structure] = []
        for operation in (*self.operations, None):
            if isinstance(operation, Structure):
                native.append(operation)
                continue
            if native:
                segments.append(as_calls(native))
                native = []
            if operation is not None:
                segments.append(operation)
        return segments

    def _without_loan(self, tensor: Tensor) -> Tensor:
        """The same memory, in a tensor that does not keep a buffer from being used again."""
        if (buffer := self._buffer_of(tensor)) is None:
            return tensor
        offset = (tensor.data_ptr() - buffer.ctypes.data) // tensor.element_size()
        return torch.from_numpy(buffer).view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def _buffer_of(self, tensor: Tensor) -> np.ndarray[Any, Any] | None:
        address = tensor.data_ptr()
        return next((buffer for buffer in self._buffers if 0 <= address - buffer.ctypes.data < buffer.nbytes), None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not getattr(func, "is_view", False):
            raise StrayOperation(str(func))
        return func(*args, **(kwargs or {}))
