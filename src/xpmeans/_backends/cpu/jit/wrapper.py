"""The function through which Python calls a kernel.

The dispatcher has matched the exact argument types, so arrays and tuples are read in place, without the checks, calls
and cleanup blocks that make Numba's wrapper larger than most kernels.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xpmeans._backends.cpu.array_structs import create_array
from xpmeans._backends.cpu.gil_handoff import emit_lease_acquire, emit_lease_release
from xpmeans._backends.cpu.jit.builder import FoldingBuilder, remove_unused_structs

# Byte offsets in CPython's tuple and in NumPy's `PyArrayObject_fields`, whose layout is part of NumPy's ABI.
_POINTER_BYTES = tuple.__itemsize__
_TUPLE_ITEMS_OFFSET = tuple.__basicsize__
_ARRAY_OFFSETS = [object.__basicsize__ + field * _POINTER_BYTES for field in (0, 2, 3)]  # data, shape and strides


def create_wrapper_module(context: Any, descriptor: Any) -> ir.Module:
    """Return a module with the `PyCFunction` that unboxes the arguments and runs a kernel without the GIL."""
    module = context.create_module("wrapper")
    call_convention = context.call_conv
    kernel_type = call_convention.get_function_type(descriptor.restype, descriptor.argtypes)
    kernel = ir.Function(module, kernel_type, descriptor.llvm_func_name)
    pyobject = context.get_argument_type(types.pyobject)
    wrapper = ir.Function(module, ir.FunctionType(pyobject, [pyobject] * 3), descriptor.llvm_cpython_wrapper_name)
    builder = FoldingBuilder(wrapper.append_basic_block())
    api = context.get_python_api(builder)
    arguments = _unbox_items(api, descriptor.argtypes, wrapper.args[1])
    with cgutils.if_unlikely(builder, api.c_api_error()):  # an integer has overflowed
        builder.ret(api.get_null_object())
    thread_state = api.save_thread()
    emit_lease_release(builder)
    status, result = call_convention.call_function(builder, kernel, descriptor.restype, descriptor.argtypes, arguments)
    emit_lease_acquire(builder)
    api.restore_thread(thread_state)
    with builder.if_then(status.is_ok, likely=True):
        builder.ret(api.from_native_return(descriptor.restype, result, None))
    call_convention.raise_error(builder, api, status)
    builder.ret(api.get_null_object())
    remove_unused_structs(wrapper)
    return module


def _load_field(builder: ir.IRBuilder, base: ir.Value, offset: int, field_type: ir.Type) -> ir.Value:
    """Load the value at `offset` bytes from the byte pointer `base`."""
    return builder.load(builder.bitcast(builder.gep(base, [cgutils.intp_t(offset)]), field_type.as_pointer()))


def _unbox_items(api: Any, item_types: Any, items: ir.Value) -> list[ir.Value]:
    """Return the native values of the Python tuple `items`."""
    return [
        _unbox_value(
            api, item_type, _load_field(api.builder, items, _TUPLE_ITEMS_OFFSET + i * _POINTER_BYTES, api.pyobj)
        )
        for i, item_type in enumerate(item_types)
    ]


def _unbox_value(api: Any, value_type: types.Type, value: ir.Value) -> ir.Value:
    """Return the native value of the Python object `value`."""
    context, builder = api.context, api.builder
    match value_type:
        case types.Array():
            return _unbox_array(api, value_type, value)
        case types.BaseTuple():
            return context.make_tuple(builder, value_type, _unbox_items(api, value_type, value))
        case types.Float():
            return context.cast(builder, api.float_as_double(value), types.float64, value_type)
        case types.Integer(signed=True):
            return context.cast(builder, api.long_as_longlong(value), types.int64, value_type)
    return api.to_native_value(value_type, value).value


def _unbox_array(api: Any, array_type: types.Array, array: ir.Value) -> ir.Value:
    builder = api.builder
    data, *vectors = (_load_field(builder, array, offset, cgutils.voidptr_t) for offset in _ARRAY_OFFSETS)
    shape, strides = (
        [_load_field(builder, vector, axis * _POINTER_BYTES, cgutils.intp_t) for axis in range(array_type.ndim)]
        for vector in vectors
    )
    return create_array(api.context, builder, array_type, data, shape, strides)
