"""The Numba target and the sequence of passes that compile a kernel."""

import copy
from functools import cached_property
from typing import Any, Self

from numba import _dynfunc, types
from numba.core import (
    analysis,
    compiler,
    cpu,
    event,
    fastmathpass,
    ir_utils,
    registry,
    rewrites,
    ssa,
    typed_passes,
    untyped_passes,
)

from xpmeans._backends.cpu.jit.library import KernelLibrary
from xpmeans._backends.cpu.jit.lowering import KernelLower
from xpmeans._backends.cpu.jit.typing_context import KernelTypingContext
from xpmeans._backends.cpu.jit.wrapper import create_wrapper_module


class KernelContext(cpu.CPUContext):
    """A view of Numba's CPU context. It shares the implementations and the execution engine, and modifies neither."""

    def __init__(self, base: cpu.CPUContext, typing_context: KernelTypingContext) -> None:
        self.__dict__.update(vars(base))
        self.refresh = base.refresh
        self.typing_context = typing_context
        self.cached_internal_func: dict[Any, Any] = {}
        self._internal_codegen = copy.copy(base.codegen())
        self._internal_codegen._library_class = KernelLibrary

    def post_lowering(self, mod: Any, library: Any) -> None:
        if self.enable_nrt:
            super().post_lowering(mod, library)
        elif self.fastmath:
            fastmathpass.rewrite_module(mod, self.fastmath)

    def create_cpython_wrapper(self, library: KernelLibrary, fndesc: Any, *_: Any, **__: Any) -> None:
        library.wrapper_name = fndesc.llvm_cpython_wrapper_name
        library.add_ir_module(create_wrapper_module(self, fndesc))

    def get_executable(self, library: KernelLibrary, fndesc: Any, env: Any) -> Any:
        """Return the Python callable. For a function without a wrapper, it only serves as a key."""
        address = library.get_pointer_to_function(fndesc.llvm_cpython_wrapper_name)
        return _dynfunc.make_function(fndesc.lookup_module(), fndesc.qualname, "", address, env, (library,))


class KernelTarget(registry.CPUTarget):
    """The pair of contexts that kernels are compiled in."""

    def __init__(self) -> None:
        super().__init__("cpu")
        self._toplevel_typing_context = KernelTypingContext(registry.cpu_target.typing_context)
        self._toplevel_target_context = KernelContext(registry.cpu_target.target_context, self.typing_context)


class _LoweringPass(typed_passes.NativeLowering):
    lowering_class = KernelLower


def _simplify_ir(state: Any) -> None:
    """Remove the branches that the argument types decide, find the constant indices, and convert the IR to SSA."""
    analysis.rewrite_semantic_constants(state.func_ir, state.args)
    analysis.dead_branch_prune(state.func_ir, state.args)
    rewrites.rewrite_registry.apply("before-inference", state)
    state.func_ir = ssa.reconstruct_ssa(state.func_ir)
    state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)


def _strip_phi_nodes(state: Any) -> None:
    state.func_ir = typed_passes.PreLowerStripPhis()._strip_phi_nodes(state.func_ir)
    state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)


class KernelCompiler(compiler.CompilerBase):
    """Runs only the passes that kernels need: they have no closures, comprehensions, generators or `with` blocks."""

    def _compile_core(self) -> Any:
        passes = {
            "translate_bytecode": untyped_passes.TranslateByteCode().run_pass,
            "fixup_args": untyped_passes.FixupArgs().run_pass,
            "simplify_ir": _simplify_ir,
            "type_inference": typed_passes.NopythonTypeInference().run_pass,
            "strip_phi_nodes": _strip_phi_nodes,
            "lowering": _LoweringPass().run_pass,
            "backend": typed_passes.NoPythonBackend().run_pass,
        }
        # Numba's `PassManager` would validate the IR and recompute the live variables after each pass.
        with compiler.ConfigStack().enter(self.state.flags.copy()):
            for name, run_pass in passes.items():
                with event.trigger_event("numba:run_pass", data={"name": name}):
                    run_pass(self.state)
        self.state.pipeline = None
        return self.state.cr


class PipelineDispatcher(registry.CPUDispatcher):
    """Compiles a function with `KernelCompiler`."""

    targetdescr = KernelTarget()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, pipeline_class=KernelCompiler)

    @cached_property
    def _callee(self) -> Self:
        """The variant that other kernels link: it needs no wrapper, and no machine code of its own."""
        if self.targetoptions.get("no_cpython_wrapper"):
            return self
        return type(self)(self.py_func, targetoptions=self.targetoptions | {"no_cpython_wrapper": True})

    @property
    def _numba_type_(self) -> types.Dispatcher:
        return types.Dispatcher(self._callee)

    def _compilation_chain_init_hook(self) -> None:
        """Skip the import of other packages' Numba extensions, which a cache hit does not need."""
