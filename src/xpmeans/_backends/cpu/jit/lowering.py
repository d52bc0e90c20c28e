"""Lowering typed Numba IR to LLVM IR, with shorter code for variables, element access and `range` loops."""

from collections import Counter
from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import analysis, cgutils, ir, lowering

from xpmeans._backends.cpu.array_structs import create_array, get_array_fields, get_itemsize
from xpmeans._backends.cpu.jit.builder import FoldingBuilder, remove_unused_structs

_INT64 = llvm.IntType(64)
_TYPED_OPERATIONS = {"getitem", "static_getitem", "getattr", "getiter", "iternext"}  # chosen by the operand's type


class KernelLower(lowering.Lower):
    """Each override handles the common case, and leaves the others to Numba."""

    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.builder = FoldingBuilder(self.entry_block)
        if not fndesc.inline:  # a kernel that another one calls vectorizes, and hence rounds, as it does on its own
            self.function.attributes.add("noinline")
            # Otherwise LLVM spills vectors to unaligned slots, and the stack's random offset decides a kernel's speed.
            self.function.attributes.alignstack = 64

    def lower_normal_function(self, fndesc: Any) -> None:
        super().lower_normal_function(fndesc)
        remove_unused_structs(self.function)

    def emit_environment_object(self) -> None:
        """Omit the environment, which only holds Python objects."""

    def _find_singly_assigned_variable(self) -> None:
        """Find the variables that need no stack slot: their only assignment precedes and dominates every use."""
        blocks = self.func_ir.blocks
        assignments = [(inst.target.name, label) for label in blocks for inst in blocks[label].find_insts(ir.Assign)]
        counts = Counter(name for name, _ in assignments)
        defining_labels = {name: label for name, label in assignments if counts[name] == 1}
        dominators = analysis.compute_cfg_from_blocks(blocks).dominators()
        for label, names in analysis.compute_use_defs(blocks).usemap.items():
            for name in names & defining_labels.keys():
                if defining_labels[name] >= label or defining_labels[name] not in dominators.get(label, ()):
                    del defining_labels[name]
        self._singly_assigned_vars = set(defining_labels)
        self._blk_local_varmap: dict[str, llvm.Value] = {}

    def lower_inst(self, inst: Any) -> None:
        if isinstance(inst, ir.SetItem | ir.StaticSetItem):
            index = inst.index if isinstance(inst, ir.SetItem) else inst.index_var
            if self._selects_element(inst.target, index):
                array_type = self.typeof(inst.target.name)
                value_type = self.fndesc.calltypes[inst].args[2]
                value = self.context.cast(
                    self.builder, self._cast_var(inst.value, value_type), value_type, array_type.dtype
                )
                pointer = self._get_element_pointer(inst.target, index)
                self.context.pack_value(self.builder, array_type.dtype, value, pointer, _get_alignment(array_type))
                return
        super().lower_inst(inst)

    def lower_expr(self, resty: types.Type, expr: Any) -> llvm.Value:
        builder = self.builder
        operand_type: Any = self.typeof(expr.value.name) if expr.op in _TYPED_OPERATIONS else None
        match expr.op:
            case "getitem" | "static_getitem":
                index = expr.index if expr.op == "getitem" else expr.index_var
                if self._selects_element(expr.value, index):
                    pointer = self._get_element_pointer(expr.value, index)
                    dtype = operand_type.dtype
                    value = self.context.unpack_value(builder, dtype, pointer, _get_alignment(operand_type))
                    return self.context.cast(builder, value, dtype, resty)
            case "getattr" if expr.attr == "shape" and isinstance(operand_type, types.Array):
                return self._get_array_fields(expr.value).shape
            case "pair_first" | "pair_second":
                return builder.extract_value(self.loadvar(expr.value.name), int(expr.op == "pair_second"))
            case "getiter" if operand_type == types.range_state64_type:
                return self._create_range_iterator(self.loadvar(expr.value.name))
            case "iternext" if operand_type == types.range_iter64_type:
                return self._advance_range_iterator(self.loadvar(expr.value.name))
        return super().lower_expr(resty, expr)

    def lower_call(self, resty: types.Type, expr: Any) -> llvm.Value:
        function = getattr(self.typeof(expr.func.name), "typing_key", None)
        if function is len and isinstance(self.typeof(expr.args[0].name), types.Array):
            length = self.builder.extract_value(self._get_array_fields(expr.args[0]).shape, 0)
            return self.context.cast(self.builder, length, types.intp, resty)
        if function is range and resty == types.range_state64_type and not expr.vararg:
            limits = [self._cast_var(argument, types.int64) for argument in expr.args]
            limits = [_INT64(0), *limits] if len(limits) == 1 else limits
            return cgutils.make_anonymous_struct(self.builder, [*limits, _INT64(1)][:3])
        if function == "array.view" and resty.layout == "C" and resty.ndim:
            return self._create_view(expr.func, resty)
        return super().lower_call(resty, expr)

    def _create_view(self, method: ir.Var, view_type: types.Array) -> llvm.Value:
        """Return the C-contiguous array that `method` is bound to, with the dtype of `view_type`."""
        builder = self.builder
        array_type = self.typeof(method.name).this
        fields = get_array_fields(self.context, builder, array_type, self.loadvar(method.name))
        old_size, new_size = (_INT64(get_itemsize(self.context, item)) for item in (array_type, view_type))
        *shape, last_length = cgutils.unpack_tuple(builder, fields.shape)
        shape.append(builder.udiv(builder.mul(last_length, old_size), new_size))
        strides = [*cgutils.unpack_tuple(builder, fields.strides)[:-1], new_size]
        return create_array(self.context, builder, view_type, fields.data, shape, strides)

    def _get_array_fields(self, array: ir.Var) -> Any:
        return get_array_fields(self.context, self.builder, self.typeof(array.name), self.loadvar(array.name))

    def _get_index_types(self, index: ir.Var) -> tuple[types.Type, ...]:
        index_type = self.typeof(index.name)
        return tuple(index_type) if isinstance(index_type, types.BaseTuple) else (index_type,)

    def _selects_element(self, array: ir.Var, index: ir.Var | None) -> bool:
        """Return whether `array[index]` is one element of an array."""
        array_type = self.typeof(array.name)
        if index is None or not isinstance(array_type, types.Array):
            return False
        index_types = self._get_index_types(index)
        return len(index_types) == array_type.ndim and all(isinstance(item, types.Integer) for item in index_types)

    def _get_element_pointer(self, array: ir.Var, index: ir.Var) -> llvm.Value:
        """Return the address of `array[index]`. A negative index counts from the end."""
        builder = self.builder
        fields = self._get_array_fields(array)
        value = self.loadvar(index.name)
        items = [value] if isinstance(value.type, llvm.IntType) else cgutils.unpack_tuple(builder, value)
        indices = []
        for axis, (item, item_type) in enumerate(zip(items, self._get_index_types(index), strict=True)):
            position = self.context.cast(builder, item, item_type, types.intp)
            if item_type.signed and not (isinstance(item_type, types.IntegerLiteral) and item_type.literal_value >= 0):
                wrapped = builder.add(position, builder.extract_value(fields.shape, axis))
                position = builder.select(builder.icmp_signed("<", position, position.type(0)), wrapped, position)
            indices.append(position)
        return cgutils.get_item_pointer(
            self.context, builder, self.typeof(array.name), fields, indices, boundscheck=self.context.enable_boundscheck
        )

    def _create_range_iterator(self, limits: llvm.Value) -> llvm.Value:
        """Return Numba's iterator struct, without the second counter that it keeps for the remaining length."""
        start, stop, step = cgutils.unpack_tuple(self.builder, limits)
        if not (isinstance(step, llvm.Constant) and step.constant):
            with cgutils.if_unlikely(self.builder, cgutils.is_null(self.builder, step)):
                self.return_exception(ValueError, ("range() arg 3 must not be zero",), loc=self.loc)
        counter = cgutils.alloca_once_value(self.builder, start)
        return cgutils.make_anonymous_struct(self.builder, [counter, stop, step, counter.type(None)])

    def _advance_range_iterator(self, iterator: llvm.Value) -> llvm.Value:
        """Return the pair of the next value and whether it is in range."""
        builder = self.builder
        counter, stop, step, _ = cgutils.unpack_tuple(builder, iterator)
        value = builder.load(counter)
        builder.store(builder.add(value, step, flags=["nsw"]), counter)
        is_ascending = builder.icmp_signed(">", step, _INT64(0))
        is_valid = builder.select(
            is_ascending, builder.icmp_signed("<", value, stop), builder.icmp_signed(">", value, stop)
        )
        return cgutils.make_anonymous_struct(builder, [value, is_valid])


def _get_alignment(array_type: types.Array) -> int | None:
    return None if array_type.aligned else 1
