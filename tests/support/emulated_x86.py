"""Run the kernels' AVX-512 and VNNI code paths on a CPU that has only AVX2.

LLVM splits wide portable vectors by itself, so only the x86 intrinsics need replacements.
"""

from llvmlite import ir
from numba.core import cgutils

from xpmeans._backends.cpu import compiler

I8, I16, I32 = map(ir.IntType, (8, 16, 32))
# These operate within 128-bit blocks, so each half of the result depends only on the same half of the operands.
AVX2_INTRINSICS = {
    "llvm.x86.avx512.pmaddubs.w.512": "llvm.x86.avx2.pmadd.ub.sw",
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx2.pmadd.wd",
    "llvm.x86.avx512.packssdw.512": "llvm.x86.avx2.packssdw",
    "llvm.x86.avx512.packsswb.512": "llvm.x86.avx2.packsswb",
}


def select_lanes(builder, first, second, indices):
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(indices)), list(indices)))


def emit_in_halves(builder, name, result_type, operands):
    """Call the 256-bit intrinsic `name` on each half of the operands."""
    size = operands[0].type.count // 2
    halves = []
    for start in 0, size:
        arguments = [select_lanes(builder, operand, operand, range(start, start + size)) for operand in operands]
        half_type = ir.VectorType(result_type.element, result_type.count // 2)
        signature = ir.FunctionType(half_type, [argument.type for argument in arguments])
        halves.append(builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments))
    return select_lanes(builder, *halves, range(result_type.count))


def emit_dot_product(builder, element, total, left, right):
    """Emit vpdpbusd, whose `left` is unsigned, for int8, and vpdpwssd for int16."""
    step = 32 // element.width
    count = step * total.type.count
    left, right = (builder.bitcast(operand, ir.VectorType(element, count)) for operand in (left, right))
    extend_left = builder.zext if element == I8 else builder.sext
    products = builder.mul(extend_left(left, ir.VectorType(I32, count)), builder.sext(right, ir.VectorType(I32, count)))
    for offset in range(step):
        total = builder.add(total, select_lanes(builder, products, products, range(offset, count, step)))
    return total


def install(lanes, *, has_vnni):
    """Select the tile shape of another CPU. Call it before any kernel is imported, with an empty kernel cache."""
    compiler.LANES, compiler.TILE_CENTERS = lanes, lanes // 2
    compiler.TILE_ROWS = lanes * compiler.TILE_VECTORS
    compiler.HAS_VNNI = has_vnni
    from xpmeans._backends.cpu.simd import Value

    call_natively = Value.call_function

    def call_function(first, name, result_type, *others):
        operands = [value.raw for value in (first, *others)]
        if name in AVX2_INTRINSICS:
            return first.wrap(emit_in_halves(first.builder, AVX2_INTRINSICS[name], result_type, operands))
        if ".vpdp" in name:
            return first.wrap(emit_dot_product(first.builder, I8 if "busd" in name else I16, *operands))
        return call_natively(first, name, result_type, *others)

    Value.call_function = call_function
