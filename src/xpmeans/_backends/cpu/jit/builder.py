"""Building LLVM IR without the struct traffic that LLVM would have to parse and then optimize away."""

from typing import Any

from llvmlite import ir


class FoldingBuilder(ir.IRBuilder):
    """Reads a field of a struct from the instruction that inserted it, so that most structs are never used."""

    def extract_value(self, agg: ir.Value, idx: Any, name: str = "") -> ir.Value:
        indices = list(idx) if isinstance(idx, tuple | list) else [idx]
        while isinstance(agg, ir.InsertValue) and len(indices) == len(agg.indices) == 1:
            if agg.indices[0] == indices[0]:
                return agg.value
            agg = agg.aggregate
        return super().extract_value(agg, idx, name)


def remove_unused_structs(function: ir.Function) -> None:
    """Delete the instructions of `function` that build or read a struct, if their result is not used."""
    instructions = [instruction for block in function.blocks for instruction in block.instructions]
    struct_types = ir.InsertValue, ir.ExtractValue
    pending = [instruction for instruction in instructions if type(instruction) not in struct_types]
    used_ids = set(map(id, pending))
    while pending:
        instruction = pending.pop()
        is_phi = type(instruction) is ir.PhiInstr
        for operand in [value for value, _ in instruction.incomings] if is_phi else instruction.operands:
            if type(operand) in struct_types and id(operand) not in used_ids:
                used_ids.add(id(operand))
                pending.append(operand)
    for block in function.blocks:
        block.instructions[:] = [instruction for instruction in block.instructions if id(instruction) in used_ids]
