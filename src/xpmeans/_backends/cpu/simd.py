"""Explicit SIMD code generation for Numba, whose auto-vectorizer does not keep a tile of accumulators in registers.

A function decorated with `@simd_intrinsic` runs once, while its caller compiles, and emits the LLVM IR that replaces
the call. It receives arrays as `Buffer`s and numbers as `Value`s. A Python `for` or `if` is evaluated at compile time,
so it unrolls or specializes; `code.loop` and `code.if_then` emit run-time control flow. The vectors are LLVM's portable
vector types, so the same source compiles to AVX-512, AVX2 and NEON.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from xpmeans._backends.cpu.array_structs import get_array_fields

F32 = ir.FloatType()
F64 = ir.DoubleType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

type Operand = Value | float

# For each byte value, the positions of its set bits, followed by those of its clear bits.
_SET_BIT_POSITIONS = ir.Constant(
    ir.ArrayType(ir.VectorType(I8, 8), 256), [sorted(range(8), key=lambda bit: ~byte >> bit & 1) for byte in range(256)]
)


def _make_vector_type(element: ir.Type, lanes: int | None) -> ir.Type:
    """Return the vector type with `lanes` elements, or the scalar type `element` if `lanes` is None."""
    return element if lanes is None else ir.VectorType(element, lanes)


def _make_binary_operator(float_instruction: str, integer_instruction: str) -> Callable[[Value, Operand], Value]:
    """Return a `Value` method that emits one of the two named `IRBuilder` instructions, by operand type."""

    def operation(self: Value, other: Operand) -> Value:
        left, right = self.broadcast_with(other)
        return self.wrap(
            getattr(self.builder, float_instruction if self.is_float else integer_instruction)(left, right)
        )

    return operation


def _make_comparison_operator(symbol: str) -> Callable[[Value, Operand], Value]:
    """Return a `Value` method that emits the comparison `symbol`."""

    def operation(self: Value, other: Operand) -> Value:
        # Operands are never NaN; declaring that lets LLVM select single min/max instructions.
        if self.is_float:
            return self.wrap(self.builder.fcmp_ordered(symbol, *self.broadcast_with(other), flags=("nnan", "nsz")))
        return self.wrap(self.builder.icmp_signed(symbol, *self.broadcast_with(other)))

    return operation


class Value:
    """A scalar or vector IR value. In an operation with a vector, a scalar is broadcast to every lane."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self.raw = raw
        self.lanes: Any = raw.type.count if isinstance(raw.type, ir.VectorType) else None
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in (F32, F64)

    __add__ = _make_binary_operator("fadd", "add")
    __sub__ = _make_binary_operator("fsub", "sub")
    __mul__ = _make_binary_operator("fmul", "mul")
    __lshift__ = _make_binary_operator("", "shl")
    __truediv__ = _make_binary_operator("fdiv", "")
    __rshift__ = _make_binary_operator("", "ashr")
    __and__ = _make_binary_operator("", "and_")
    __or__ = _make_binary_operator("", "or_")
    __lt__ = _make_comparison_operator("<")
    __le__ = _make_comparison_operator("<=")
    equals = _make_comparison_operator("==")
    not_equals = _make_comparison_operator("!=")

    def wrap(self, raw: ir.Value) -> Value:
        """Wrap another IR value of the same function."""
        return Value(self.builder, raw)

    def broadcast_with(self, *others: Operand) -> list[ir.Value]:
        """Return this value and `others` as IR values, broadcast to the same number of lanes."""
        values = [self, *(x if isinstance(x, Value) else self.wrap(self.element(x)) for x in others)]
        lanes = max(value.lanes or 0 for value in values)
        return [(value.repeat(lanes) if lanes and not value.lanes else value).raw for value in values]

    def where(self, if_true: Value, if_false: Operand) -> Value:
        """Select `if_true` where this condition holds and `if_false` elsewhere."""
        if self.lanes and not if_true.lanes:
            if_true = if_true.repeat(self.lanes)
        return self.wrap(self.builder.select(self.raw, *if_true.broadcast_with(if_false)))

    def min(self, other: Operand) -> Value:
        return (self < other).where(self, other)

    def max(self, other: Operand) -> Value:
        left, right = map(self.wrap, self.broadcast_with(other))
        return (right < left).where(left, right)

    def call_intrinsic(self, name: str, *others: Operand) -> Value:
        """Call the LLVM intrinsic `name`, whose arguments and result all have the same type."""
        first, *rest = map(self.wrap, self.broadcast_with(*others))
        lanes = f"v{first.lanes}" if first.lanes else ""
        return first.call_function(f"llvm.{name}.{lanes}{self.element.intrinsic_name}", first.raw.type, *rest)

    def call_function(self, name: str, result_type: ir.Type, *others: Value) -> Value:
        """Call the external function with the full `name` on this value and `others`."""
        args = [value.raw for value in (self, *others)]
        signature = ir.FunctionType(result_type, [argument.type for argument in args])
        return self.wrap(self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args))

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Return `self * factor + addend`, fused where the CPU supports it."""
        return self.call_intrinsic("fmuladd", factor, addend)

    def to(self, element: ir.Type, *, signed: bool = True) -> Value:
        """Convert each lane to the type `element`. To convert floats to integers, use `to_integer`."""
        if element == self.element:
            return self
        if self.is_float:
            conversion = "fpext" if element == F64 else "fptrunc"
        elif element in (F32, F64):
            conversion = "sitofp" if signed else "uitofp"
        else:
            conversion = "trunc" if element.width < self.element.width else "sext" if signed else "zext"
        return self.wrap(getattr(self.builder, conversion)(self.raw, _make_vector_type(element, self.lanes)))

    def to_integer(self) -> Value:
        """Convert integer-valued floats to int64."""
        return self.wrap(self.builder.fptosi(self.raw, _make_vector_type(I64, self.lanes)))

    def bitcast(self, element: ir.Type) -> Value:
        """Reinterpret the bits of each lane as `element`, a type of the same width."""
        return self.wrap(self.builder.bitcast(self.raw, _make_vector_type(element, self.lanes)))

    def bitcast_lanes(self, element: ir.IntType) -> Value:
        """Reinterpret an integer vector as lanes of another width. The number of lanes changes."""
        return self.wrap(
            self.builder.bitcast(self.raw, _make_vector_type(element, self.lanes * self.element.width // element.width))
        )

    def to_bitmask(self) -> Value:
        """Pack a vector of conditions into an int64 with one bit per lane."""
        return self.wrap(self.builder.bitcast(self.raw, ir.IntType(self.lanes))).to(I64, signed=False)

    def __getitem__(self, lane: int) -> Value:
        return self.wrap(self.builder.extract_element(self.raw, I32(lane)))

    def shuffle(self, lanes: Iterable[int], second: Value | None = None) -> Value:
        """Return the vector of the given `lanes`. The lanes of `second` are numbered after those of this vector."""
        mask = [I32(lane) for lane in lanes]
        order = ir.Constant(ir.VectorType(I32, len(mask)), mask)
        return self.wrap(self.builder.shuffle_vector(self.raw, (second or self).raw, order))

    def repeat(self, times: int) -> Value:
        """Return a vector with `times` consecutive copies of this scalar or vector."""
        vector = self if self.lanes else concat_values([self])
        return vector.shuffle([*range(vector.lanes)] * times)

    def reduce_groups(self, combine: Callable[[Value, Value], Value], n_groups: int, register_lanes: int) -> Value:
        """Reduce each of `n_groups` runs of consecutive 32-bit lanes to one lane with `combine`.

        Shuffles stay within 128 bits as long as possible, which is faster. `register_lanes` is the number of lanes of a
        hardware vector.
        """
        value = self
        lane_groups = [lane * n_groups // self.lanes for lane in range(self.lanes)]
        while value.lanes > n_groups:
            step = lane_groups.index(lane_groups[0], 1)
            left_lanes = [lane for lane in range(value.lanes) if not lane & step]
            if step == 1:
                left_lanes.sort(key=lambda lane: (lane // (2 * register_lanes), lane % register_lanes // 4))
            value = combine(value.shuffle(left_lanes), value.shuffle(lane + step for lane in left_lanes))
            lane_groups = [lane_groups[lane] for lane in left_lanes]
        return value.shuffle(map(lane_groups.index, range(n_groups)))

    def reduce_to(self, lanes: int, combine: Callable[[Value, Value], Value] = __add__) -> Value:
        """Combine the upper half of the vector with the lower half until `lanes` lanes remain."""
        if self.lanes == lanes:
            return self
        lower = self.shuffle(range(self.lanes // 2))
        upper = self.shuffle(range(self.lanes // 2, self.lanes))
        return combine(lower, upper).reduce_to(lanes, combine)

    def sum(self) -> Value:
        """Return the sum of all lanes as a scalar."""
        return self.reduce_to(1)[0]


def concat_values(values: Sequence[Value]) -> Value:
    """Concatenate scalars, or a power-of-two number of equally long vectors, into one vector."""
    first = values[0]
    if not first.lanes:
        raw = ir.Constant(ir.VectorType(first.element, len(values)), None)
        for lane, value in enumerate(values):
            raw = first.builder.insert_element(raw, value.raw, I32(lane))
        return first.wrap(raw)
    if len(values) == 1:
        return first
    left = concat_values(values[: len(values) // 2])
    right = concat_values(values[len(values) // 2 :])
    return left.shuffle(range(2 * left.lanes), right)


class Variable:
    """A mutable stack slot, for values that change inside `code.loop` or `code.if_then`."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._stack_slot = cgutils.alloca_once(initial.builder, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._stack_slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._stack_slot)


class Buffer:
    """An array argument. Indices are not checked; a vector access covers contiguous memory from its index."""

    def __init__(self, code: CodeGenerator, array_type: types.Array, raw: ir.Value) -> None:
        self.code = code
        self.array_type = array_type
        self._array = get_array_fields(code.context, code.builder, array_type, raw)
        self.shape = [Value(code.builder, size) for size in cgutils.unpack_tuple(code.builder, self._array.shape)]
        self.element = code.context.get_data_type(array_type.dtype)
        self._is_view = False
        self._row_length = 0

    def view_as(self, element: ir.Type) -> Buffer:
        """Return a view of the same memory whose last axis is indexed in units of `element`."""
        view = copy.copy(self)
        view.element = element
        view._is_view = True
        return view

    def with_row_length(self, length: int) -> Buffer:
        """Return a view of this matrix with a compile-time row `length`, so that addressing needs no registers."""
        view = copy.copy(self)
        view._row_length = length
        return view

    def _get_pointer(self, index: Sequence[Value | int], value_type: ir.Type) -> ir.Value:
        """Return the address of the element at `index`, as a pointer to `value_type`."""
        builder = self.code.builder
        indices = [i.to(I64).raw if isinstance(i, Value) else I64(i) for i in index]
        if self._row_length:
            flat_index = builder.add(builder.mul(indices[0], I64(self._row_length)), indices[1])
            return builder.bitcast(builder.gep(self._array.data, [flat_index]), value_type.as_pointer())
        base_indices = [*indices[:-1], I64(0)] if self._is_view else indices
        item = cgutils.get_item_pointer(self.code.context, builder, self.array_type, self._array, base_indices)
        if self._is_view:
            item = builder.gep(builder.bitcast(item, self.element.as_pointer()), indices[-1:])
        return builder.bitcast(item, value_type.as_pointer())

    def load(self, *index: Value | int, lanes: int | None = None, element: ir.Type | None = None) -> Value:
        """Load the scalar at `index`, or `lanes` contiguous values. `element` overrides the array's element type."""
        value_type = _make_vector_type(element or self.element, lanes)
        return Value(
            self.code.builder, self.code.builder.load(self._get_pointer(index, value_type), align=1, typ=value_type)
        )

    def store(self, value: Value, *index: Value | int) -> None:
        """Store a scalar or a vector at `index`."""
        if value.lanes and value.is_float and isinstance(value.raw, ir.SelectInstr):
            # Without the fence LLVM may emit a masked store, which is slow on AMD's AVX2.
            value = value.call_intrinsic("arithmetic.fence")
        self.code.builder.store(value.raw, self._get_pointer(index, value.raw.type), align=1)

    def gather(self, indices: Value) -> Value:
        """Load the elements of a one-dimensional array at `indices`."""
        if not indices.lanes:
            return self.load(indices)
        return concat_values([self.load(indices[lane].to(I64, signed=False)) for lane in range(indices.lanes)])

    def append_indices(self, count: Variable, first: Value, mask: Value) -> None:
        """Append `first + lane` for each lane set in `mask` and advance `count`, without branching.

        Up to eight elements past the new `count` are overwritten.
        """
        if not mask.lanes:
            self.store(first.to(self.element), count.value)
            count.value += mask.to(I64, signed=False)
            return
        table = self.code.context.insert_unique_const(self.code.builder.module, "set_bits", _SET_BIT_POSITIONS)
        for lane in range(0, mask.lanes, 8):
            byte = mask.shuffle(range(lane, lane + 8)).to_bitmask()
            lanes = byte.wrap(self.code.builder.load(self.code.builder.gep(table, [I64(0), byte.raw])))
            self.store(lanes.to(self.element) + (first + lane).to(self.element), count.value)
            count.value += byte.call_intrinsic("ctpop")

    def prefetch(self, *index: Value | int) -> None:
        """Prefetch the cache line of the element at `index`, which may be out of bounds."""
        pointer = self._get_pointer(index, I8)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.code.builder.module, signature, "llvm.prefetch.p0")
        self.code.builder.call(function, [pointer, I32(0), I32(3), I32(1)])


class CodeGenerator:
    """Emits constants and control flow into the function being compiled."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context = context
        self.builder = builder

    def constant(self, value: float, element: ir.Type, lanes: int | None = None) -> Value:
        """Return a scalar constant, or a vector that holds it in each of `lanes` lanes."""
        scalar = Value(self.builder, element(value))
        return scalar.repeat(lanes) if lanes else scalar

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Emit a run-time loop over `range(start, stop, step)` and yield its index."""
        first, end = (x.raw if isinstance(x, Value) else I64(x) for x in (start, stop))
        with cgutils.for_range_slice(self.builder, first, end, I64(step)) as (index, _):
            yield Value(self.builder, index)
        # Loops are unrolled explicitly; further unrolling by LLVM only increases the compile time.
        back_edge = index.incomings[-1][1].terminator
        back_edge.set_metadata("llvm.loop", self._make_loop_metadata())

    def vector_loop(self, count: Value, widths: Sequence[int], body: Callable[[Value, int | None], None]) -> None:
        """Emit loops over `count` elements that call `body(first, lanes)`.

        `lanes` is each of `widths` in turn, then None for the scalar remainder.
        """
        start: Value | int = 0
        for lanes in (*widths, None):
            stop = count & -(lanes or 1)
            with self.loop(start, stop, lanes or 1) as first:
                body(first, lanes)
            start = stop

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        """Emit a block that runs only if `condition` holds."""
        with self.builder.if_then(condition.raw):
            yield

    def _make_loop_metadata(self) -> ir.MDValue:
        """Return loop metadata that disables LLVM's unrolling and auto-vectorization."""
        module = self.builder.module
        candidate_masks = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", I32(1)]]
        node = ir.MDValue(
            module, [module.add_metadata(hint) for hint in candidate_masks], name=str(len(module.metadata))
        )
        # LLVM requires loop metadata to start with a self-reference.
        node.operands = (node, *node.operands)
        return node

    def wrap_argument(self, numba_type: types.Type, raw: ir.Value) -> Any:
        """Wrap a Numba argument as a `Buffer`, a `Value`, a tuple of those, or None. Integers become int64."""
        if numba_type == types.none:
            return None
        if isinstance(numba_type, types.Array):
            return Buffer(self, numba_type, raw)
        if isinstance(numba_type, types.BaseTuple):
            items = map(
                self.wrap_argument, numba_type, cgutils.unpack_tuple(self.builder, raw, len(numba_type)), strict=True
            )
            return numba_type.instance_class(*items) if isinstance(numba_type, types.BaseNamedTuple) else tuple(items)
        value = Value(self.builder, raw)
        return value.to(I64, signed=numba_type.signed) if isinstance(numba_type, types.Integer) else value


def simd_intrinsic(return_type: types.Type = types.void) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorator: make the IR generator `generate(code, *args)` callable from kernels as `generate(*args)`."""

    def decorate(generate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(generate)
        def resolve_types(_: Any, *argument_types: types.Type) -> Any:
            def emit(context: Any, builder: ir.IRBuilder, signature: Any, raw: Sequence[ir.Value]) -> Any:
                code = CodeGenerator(context, builder)
                value = generate(code, *map(code.wrap_argument, signature.args, raw, strict=True))
                return context.get_dummy_value() if value is None else value.raw

            return return_type(*map(types.unliteral, argument_types)), emit

        return intrinsic(resolve_types)

    return decorate
