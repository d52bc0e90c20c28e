"""Type inference that resolves each call once, and compiles no separate function for a scalar builtin."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core import imputils, typing
from numba.core.typing import templates


class KernelTypingContext(typing.Context):
    """A view of Numba's typing context, whose registries it shares."""

    def __init__(self, base: typing.Context) -> None:
        self.__dict__.update(vars(base))
        self.refresh = base.refresh

    def resolve_value_type(self, val: Any) -> types.Type:
        # Numba first tries `typeof`, which fails slowly for a function.
        value_type = self._lookup_global(val) if callable(val) else None
        return value_type if isinstance(value_type, _MemoizedFunction) else super().resolve_value_type(val)

    def _lookup_global(self, gv: Any) -> types.Type | None:
        value_type = super()._lookup_global(gv)
        return _memoize_function(value_type) if type(value_type) is types.Function else value_type


class _MemoizedFunction(types.Function):
    """Type inference and lowering resolve each call several times, each time against every template."""

    def __init__(self, function_templates: tuple[Any, ...]) -> None:
        super().__init__(function_templates)
        self._signatures: dict[Any, Any] = {}

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if kws:
            return super().get_call_type(context, args, kws)
        if (args := tuple(args)) not in self._signatures:
            self._signatures[args] = super().get_call_type(context, args, kws)
        return self._signatures[args]


@cache
def _memoize_function(function: types.Function) -> _MemoizedFunction:
    """Return `function`, with the templates that Numba compiles from Python, its `@overload`s, tried last."""
    ordered = sorted(function.templates, key=lambda template: hasattr(template, "_overload_func"))
    scalar_template = _SCALAR_TEMPLATES.get(function.typing_key)
    return _MemoizedFunction((scalar_template, *ordered) if scalar_template else tuple(ordered))


def _create_scalar_template(function: Any, get_type: Callable[..., Any], lower: Callable[..., Any]) -> type:
    """Return a template for `function` on real scalars. `lower` receives them as `get_type(context, *types)`."""

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result_type = signature.return_type
        values = [context.cast(builder, *pair, result_type) for pair in zip(values, signature.args, strict=True)]
        return lower(context, builder, result_type, values)

    class ScalarTemplate(templates.AbstractTemplate):
        key = function
        metadata = {"target": "cpu"}  # noqa: RUF012

        def generic(self, args: Any, kws: Any) -> Any:
            if kws or not args or not all(isinstance(item, types.Integer | types.Float) for item in args):
                return None
            return get_type(self.context, *args)(*args)

        def get_impl_key(self, signature: Any) -> Any:
            return lower_call

    imputils.lower_builtin(lower_call, types.VarArg(types.Number))(lower_call)
    return ScalarTemplate


def _create_extremum_template(function: Any, compare: Any) -> type:
    def lower(context: Any, builder: Any, value_type: types.Type, values: list[Any]) -> Any:
        is_better = context.get_function(compare, types.boolean(value_type, value_type))
        best, *others = values
        for value in others:
            best = builder.select(is_better(builder, (value, best)), value, best)
        return best

    return _create_scalar_template(function, typing.Context.unify_types, lower)


_SCALAR_TEMPLATES = {
    min: _create_extremum_template(min, operator.lt),
    max: _create_extremum_template(max, operator.gt),
    int: _create_scalar_template(
        int, lambda _, item: item if isinstance(item, types.Integer) else types.intp, lambda *args: args[-1][0]
    ),
}
