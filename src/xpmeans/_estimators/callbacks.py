"""scikit-learn's callback protocol, without importing `sklearn.callback` until an estimator has a callback.

That package imports rich, which takes tens of milliseconds: far longer than a small fit.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Self

from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import process_routing

from xpmeans._utils.progress import NO_LISTENER, ResultGetter, StepListener

type ResultSetter = Callable[[Any, Any], None]  # (estimator, result): sets the fitted attributes

# scikit-learn sets these for the duration of a fit. They refer to the task tree, and through it to every callback.
_CONTEXT_ATTRIBUTES = "_callback_fit_ctx", "_skl_callbacks_to_teardown", "_parent_callback_ctx"
_NO_CALLBACKS = nullcontext(NO_LISTENER)


def _import_support_mixin() -> Any:
    from sklearn.callback import CallbackSupportMixin

    return CallbackSupportMixin


class CallbackEstimator(BaseEstimator):
    """Delegates to the methods of `sklearn.callback.CallbackSupportMixin`. A `fit` calls `_run_callbacks`."""

    _step_task_name: ClassVar[str] = "iteration"

    def set_callbacks(self, *callbacks: Any) -> Self:
        """Replace the scikit-learn callbacks that observe, and may stop, each fit. Without arguments, remove them.

        Examples
        --------
        >>> from sklearn.callback import ScoringMonitor
        >>> from xpmeans import KMeans
        >>> monitor = ScoringMonitor(scoring_train=lambda model, X, y: model.score(X))
        >>> model = KMeans(2, init=[[0], [2]]).set_callbacks(monitor).fit([[0], [2], [8], [14]])
        >>> [row["score"] for row in monitor.get_logs().train_scores if row["task_name"] == "iteration"]
        [-40.0, -20.0, -20.0]
        """
        return _import_support_mixin().set_callbacks(self, *callbacks)

    def _set_callbacks(self, callbacks: Any) -> Self:
        """Set `callbacks` without validation. Meta-estimators propagate theirs through this method."""
        return _import_support_mixin()._set_callbacks(self, callbacks)

    def get_metadata_routing(self) -> Any:
        """Return the estimator's metadata requests, together with those of its callbacks if it has any."""
        if not hasattr(self, "_skl_callbacks"):
            return super().get_metadata_routing()
        return _import_support_mixin().get_metadata_routing(self)

    def _add_callback_routing(self, router: Any) -> Any:
        return _import_support_mixin()._add_callback_routing(self, router, ("fit", "fit_predict", "fit_transform"))

    def _run_callbacks(
        self,
        data: tuple[Any, Any, Any],
        params: Mapping[str, Any],
        n_runs: int | None,
        set_result: ResultSetter | None = None,
        method: str = "fit",
    ) -> AbstractContextManager[StepListener]:
        """Return the context of the root task, whose block must set the fitted attributes.

        `data` is the caller's `(X, y, sample_weight)`, and `params` its metadata for the callbacks. `n_runs` is the
        expected number of runs, or None if it is unknown. `set_result` receives an unfitted copy of the estimator.
        """
        has_callbacks = hasattr(self, "_skl_callbacks")
        if params and not (has_callbacks and get_config()["enable_metadata_routing"]):
            raise TypeError(
                f"{type(self).__name__}.{method}() got an unexpected keyword argument {next(iter(params))!r}. "
                "Metadata for callbacks requires set_callbacks and sklearn.set_config(enable_metadata_routing=True)."
            )
        if not has_callbacks:
            return _NO_CALLBACKS
        return _TaskReporter(self, method, data, params, set_result).run_root_task(n_runs)


class _TaskReporter(StepListener):
    """Calls the hooks for the task tree of one fit: the root, its runs, and their steps."""

    is_active = True

    def __init__(
        self,
        estimator: CallbackEstimator,
        method: str,
        data: tuple[Any, Any, Any],
        params: Mapping[str, Any],
        set_result: ResultSetter | None,
    ) -> None:
        self._estimator = estimator
        self._method = method
        self._X, self._y, sample_weight = data
        if get_config()["enable_metadata_routing"]:
            self._metadata = process_routing(estimator, method, sample_weight=sample_weight, **params)["callback"]
        else:
            self._metadata = _import_support_mixin()._get_manual_callback_params(estimator, sample_weight)
        self._set_result = set_result
        self._get_result: ResultGetter | None = None  # of the current run's latest step
        self._root: Any = None
        self._run: Any = None
        self._step: Any = None
        self._run_count = 0

    @contextmanager
    def run_root_task(self, n_runs: int | None) -> Iterator[Self]:
        """Set the callbacks up, yield within the root task, and tear them down even after an error."""
        from sklearn.callback._callback_support import callback_management_context

        with callback_management_context(self._estimator):
            self._root = _import_support_mixin()._init_callback_context(
                self._estimator, self._method, max_subtasks=n_runs
            )
            self._begin_task(self._root)
            yield self
            self.end_run(is_complete=False)
            self._end_task(self._root, lambda: _replace_state(self._copy_state()))

    def begin_step(self, max_steps: int) -> None:
        if self._run is None:
            self._run_count += 1
            if self._root.max_subtasks is not None:  # a retry or a restart is a run that nobody could foresee
                self._root.max_subtasks = max(self._root.max_subtasks, self._run_count)
            self.has_stopped_run = False
            self._run = self._begin_task(self._root.subcontext("run", max_subtasks=max_steps))
        if self._step is None:
            self._step = self._begin_task(self._run.subcontext(self._estimator._step_task_name))

    def end_step(self, get_result: ResultGetter | None) -> None:
        self._get_result = get_result
        step, self._step = self._step, None
        if self._end_task(step, self._build_snapshot):
            self.has_stopped_run = self.has_stopped_any_run = True

    def end_run(self, *, is_complete: bool) -> None:
        if self._run is None:
            return
        if not is_complete:
            self._get_result = None  # its dataset may be closed
        if self._step is not None:
            self._end_task(self._step, None)
        self.has_stopped_fit = self._end_task(self._run, self._build_snapshot) and is_complete
        self._run = self._step = self._get_result = None

    def _begin_task(self, context: Any) -> Any:
        return self._call_hook(context.call_on_fit_task_begin, "on_fit_task_begin", self._build_snapshot)

    def _end_task(self, context: Any, get_attributes: Callable[[], Any] | None) -> bool:
        return self._call_hook(context.call_on_fit_task_end, "on_fit_task_end", get_attributes)

    def _call_hook(self, call: Callable[..., Any], hook_name: str, get_attributes: Callable[[], Any] | None) -> Any:
        return call(
            estimator=self._estimator,
            X=self._X,
            y=self._y,
            metadata=self._metadata[hook_name],
            reconstruction_attributes=get_attributes,
        )

    def _copy_state(self) -> dict[str, Any]:
        """Return the estimator's attributes without the callbacks, so that a hook can pickle or refit the copy."""
        excluded_names = "_skl_callbacks", *_CONTEXT_ATTRIBUTES
        return {name: value for name, value in vars(self._estimator).items() if name not in excluded_names}

    def _build_snapshot(self) -> dict[str, Any] | None:
        """Return the attributes of `fitted_estimator` for the latest step, or None if the run has had none."""
        if self._get_result is None or self._set_result is None:
            return None
        snapshot: Any = object.__new__(type(self._estimator))
        state = vars(snapshot)
        state.update({name: value for name, value in self._copy_state().items() if not name.endswith("_")})
        self._set_result(snapshot, self._get_result())
        if state.get("labels_") is None:  # both would take a pass over the rows
            state.pop("labels_", None)
            state.pop("inertia_", None)
        return _replace_state(state)


def _replace_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return reconstruction attributes that replace those of scikit-learn's copy, which may be from an earlier fit."""
    return {"__dict__": state}
