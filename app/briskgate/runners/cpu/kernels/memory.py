"""Pointers and atomics for kernels, and the way arguments reach them from Python."""

import itertools
import operator
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from briskgate.runners.cpu.kernels.jit import primitive, target

# Each is a NumPy array in Python and a bare pointer in a kernel, where `p + n` skips n elements.
Bytes = Annotated[Any, types.CPointer(types.int8)]
Shorts = Annotated[Any, types.CPointer(types.int16)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Floats = Annotated[Any, types.CPointer(types.float32)]

CACHE_LINE = 64
I32 = ir.IntType(32)


class Rows(NamedTuple):
    """Rows of floats that may be a slice of wider ones."""

    start: Floats
    stride: int


def rows_of(array: np.ndarray) -> Rows:
    return Rows(array, array.strides[0] // array.itemsize)


def aligned_zeros(shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    """Zeros that start on a cache line. Their pages cost nothing until they are written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def to_slots(arguments: tuple[Any, ...]) -> list[int]:
    """One integer per field, for `from_slots`. The caller keeps the arrays alive."""

    def slots(value: Any) -> list[int]:
        if isinstance(value, tuple):
            return to_slots(value)
        if isinstance(value, np.ndarray):
            return [int(value.ctypes.data)]
        if isinstance(value, float):
            return [int(np.float32(value).view(np.int32))]
        return [int(value)]

    return [slot for value in arguments for slot in slots(value)]


def slot_count(layout: type) -> int:
    """How many slots a NamedTuple of this class takes, with those nested in it."""
    hints = get_type_hints(layout).values()
    return sum(slot_count(hint) if hasattr(hint, "_fields") else 1 for hint in hints)


def _kernel_type(hint: Any) -> Any:
    if hasattr(hint, "_fields"):
        hints = get_type_hints(hint, include_extras=True).values()
        return types.BaseTuple.from_types(list(map(_kernel_type, hints)), hint)
    scalars = {int: types.int64, bool: types.int64, float: types.float32}
    return scalars.get(hint) or hint.__metadata__[0]


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@primitive
def from_slots(_: Any, layout: Any, slots: Any) -> Any:
    """Rebuild the NamedTuple of class `layout` that `to_slots` flattened."""
    result = _kernel_type(layout.instance_class)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        indexes = itertools.count()

        def field(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, list(map(field, kind)))
            slot = builder.load(builder.gep(arguments[1], [I32(next(indexes))]))
            if kind == types.float32:
                return builder.bitcast(builder.trunc(slot, I32), ir.FloatType())
            if kind == types.int64:
                return slot
            return builder.inttoptr(slot, context.get_value_type(kind))

        return field(result)

    return result(layout, slots), emit


@primitive
def pointer(_: Any, address: Any, element: Any) -> Any:
    """View an address, or another pointer, as a pointer to `element`."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(arguments[0], context.get_value_type(result))

    return result(address, element), emit


@primitive
def _advance(_: Any, start: Any, count: Any) -> Any:
    return start(start, types.int64), lambda _, builder, __, a: builder.gep(a[0], [a[1]])


def _add_to_pointer(start: Any, count: Any) -> Callable[..., Any] | None:
    def add(start: Any, count: Any) -> Any:
        return _advance(start, count)

    return add if isinstance(start, types.CPointer) else None


for _operator in (operator.add, operator.iadd):
    overload(_operator, jit_options={"forceinline": True})(_add_to_pointer)


@primitive
def prefetch(_: Any, at: Any) -> Any:
    """Ask for a cache line. Any address is safe."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        line = builder.bitcast(arguments[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))

    return types.void(at), emit


@primitive
def call_routine(_: Any, address: Any, slots: Any, rows: Any, job: Any, jobs: Any) -> Any:
    """Call a C function of four int64s, of which the first is the address of the slots."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        target, slots, *numbers = arguments
        kind = ir.FunctionType(ir.VoidType(), [target.type] * 4).as_pointer()
        builder.call(
            builder.inttoptr(target, kind), [builder.ptrtoint(slots, target.type), *numbers]
        )

    return types.void(types.int64, slots, types.int64, types.int64, types.int64), emit


@primitive
def increment(_: Any, counter: Any) -> Any:
    """Atomically add one and return the old value, publishing this thread's earlier writes."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), emit


@primitive
def observe(_: Any, counter: Any) -> Any:
    """Read a counter, and with it all that was written before its increments."""
    return types.int64(counter), lambda _, builder, __, a: builder.load_atomic(a[0], "acquire", 8)


@primitive
def pause(_: Any) -> Any:
    """Tell the processor that this is a spin loop."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> None:
        if target()[0].startswith("x86"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


yield_cpu = types.ExternalFunction("sched_yield", types.int32())


@primitive
def align_stack(_: Any) -> Any:
    """Of the kernel that calls it, whose spilled registers would otherwise straddle cache lines."""

    def emit(_: Any, builder: Any, *__: Any) -> None:
        builder.function.attributes.alignstack = CACHE_LINE

    return types.void(), emit
