"""Reading and building Numba's array struct as LLVM values, without a copy on the stack."""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils


class ArrayFields(NamedTuple):
    """The IR values in an array's struct. Numba's own proxy copies the struct to the stack for each access."""

    data: ir.Value
    shape: ir.Value
    strides: ir.Value


def get_array_fields(context: Any, builder: ir.IRBuilder, array_type: Any, array: ir.Value) -> ArrayFields:
    """Return the fields of `array`, a value of the Numba type `array_type`."""
    model = context.data_model_manager[array_type]
    return ArrayFields(*(builder.extract_value(array, model.get_field_position(name)) for name in ArrayFields._fields))


def get_itemsize(context: Any, array_type: Any) -> int:
    """Return the bytes per element of the Numba type `array_type`."""
    return int(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))


def create_array(
    context: Any, builder: ir.IRBuilder, array_type: Any, data: ir.Value, shape: list[ir.Value], strides: list[ir.Value]
) -> ir.Value:
    """Return the struct of an array that does not own its `data`."""
    fields = {
        "nitems": functools.reduce(builder.mul, shape, cgutils.intp_t(1)),
        "itemsize": cgutils.intp_t(get_itemsize(context, array_type)),
        "data": builder.bitcast(data, context.get_data_type(array_type.dtype).as_pointer()),
        "shape": cgutils.pack_array(builder, shape, cgutils.intp_t),
        "strides": cgutils.pack_array(builder, strides, cgutils.intp_t),
    }
    model = context.data_model_manager[array_type]
    array = model.get_value_type()(None)
    for name, field in fields.items():
        array = builder.insert_value(array, field, model.get_field_position(name))
    return array
