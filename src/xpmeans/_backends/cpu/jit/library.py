"""Optimizing a kernel's LLVM IR and generating its machine code, once."""

from llvmlite import binding
from numba.core import codegen, registry


class KernelLibrary(codegen.JITCodeLibrary):
    """Numba optimizes each function, then each module twice, and generates code for every callee as well.

    Here a callee stays unoptimized IR, and a kernel runs through one pipeline together with its callees.
    """

    wrapper_name: str | None = None  # the only symbol that Python calls; None for a callee

    def _optimize_functions(self, ll_module: binding.ModuleRef) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        if self.wrapper_name is None:
            return
        module = self._final_module
        for function in module.functions:
            if not function.is_declaration and function.name != self.wrapper_name:
                function.linkage = "internal"
        # The hot loops are unrolled explicitly. Unrolling the others, or -O3, only increases the compile time.
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.loop_interleaving = True
        options.loop_unrolling = options.slp_vectorization = False
        pass_builder = binding.create_pass_builder(self._codegen._tm, options)
        pass_builder.getModulePassManager().run(module, pass_builder)

    def _finalize_final_module(self) -> None:
        is_loaded_from_cache = self._disable_inspection
        if self.wrapper_name is None and not is_loaded_from_cache:
            self._finalize_dynamic_globals()
            self._finalized = True
            return
        # Loading from the cache skips Numba's initialization, which defines the symbols of its runtime.
        if is_loaded_from_cache and any(function.name.startswith("NRT_") for function in self._shared_module.functions):
            registry.cpu_target.target_context.refresh()
        super()._finalize_final_module()
