"""scikit-learn's callbacks on every estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.callback import AutoPropagatedCallbackMixin, FitCallback, ProgressBar, ScoringMonitor
from sklearn.metrics import adjusted_rand_score, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_callback_support

import oracle
import xpmeans
from xpmeans import BisectingKMeans, KMeans, MiniBatchKMeans, MixedKMeans, MultiKMeans
from xpmeans._kmeans import multi_fit
from xpmeans._utils.array_api import to_numpy

X = oracle.make_hard_data("noise", 300, 3)
X_WITH_NAN = np.where(np.arange(X.size).reshape(X.shape) % 50 == 7, np.nan, X)
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": np.where(X[:, 2] > np.median(X[:, 2]), "high", "low")})
PROBLEMS = X.reshape(6, 50, 3)
CASES = {
    "kmeans": (KMeans(4, random_state=0), X),
    "restarts": (KMeans(4, n_init=3, effort="plain", random_state=0), X),
    "fast": (KMeans(4, effort="fast", random_state=0), X),
    "cosine": (KMeans(4, metric="cosine", effort="plain", random_state=0), X),
    "sparse": (KMeans(4, effort="plain", random_state=0), scipy.sparse.csr_array(X)),
    "nan": (KMeans(5, nan_policy="omit", effort="plain", random_state=0), X_WITH_NAN),
    "minibatch": (MiniBatchKMeans(4, batch_size=64, random_state=0), X),
    "bisecting": (BisectingKMeans(4, random_state=0), X),
    "mixed": (MixedKMeans(4, effort="plain", random_state=0), TABLE),
    "multi": (MultiKMeans(4, random_state=0), PROBLEMS),
}
each_case = pytest.mark.parametrize(("template", "rows"), CASES.values(), ids=CASES)


class Recorder(FitCallback):
    """Records each hook. It stops a `stop_task` from the `stop_id`th on, and raises at the end of a `failing_task`."""

    def __init__(self, stop_task=None, stop_id=0, failing_task=None):
        self.stop_task, self.stop_id, self.failing_task = stop_task, stop_id, failing_task
        self.events = []
        self.models = []

    def setup(self, estimator, context):
        self.events.append(("setup", context.task_name))

    def teardown(self, estimator, context):
        self.events.append(("teardown", context.task_name))

    def on_fit_task_begin(self, estimator, context):
        self.events.append(("begin", context.task_name))

    def on_fit_task_end(self, estimator, context, *, X=None, fitted_estimator=None):
        self.events.append(("end", context.task_name))
        if context.task_name == self.failing_task:
            raise KeyError(context.task_name)
        if fitted_estimator is not None and context.task_name in ("iteration", "batch", "split"):
            fitted_estimator.predict(X)
            self.models.append(fitted_estimator)
        return context.task_name == self.stop_task and context.task_id >= self.stop_id

    def count_tasks(self, name):
        assert self.events.count(("begin", name)) == self.events.count(("end", name))
        return self.events.count(("end", name))


class PropagatedRecorder(AutoPropagatedCallbackMixin, Recorder):
    _max_propagation_depth = None


def score_model(model, X, y=None):
    return model.score(X)


def assert_same_model(model, expected):
    for name in "cluster_centers_", "labels_", "inertia_":
        assert_array_equal(getattr(model, name), getattr(expected, name))


@pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans, BisectingKMeans, MixedKMeans])
def test_scikit_learn_check_passes(estimator_class):
    check_callback_support(estimator_class.__name__, estimator_class(3))


@each_case
def test_callbacks_see_nested_tasks_and_do_not_change_the_result(template, rows):
    recorder = Recorder()
    assert_same_model(clone(template).set_callbacks(recorder).fit(rows), clone(template).fit(rows))
    assert (recorder.events[0], recorder.events[-1]) == (("setup", "fit"), ("teardown", "fit"))
    stack = []
    for event, name in recorder.events[1:-1]:
        if event == "begin":
            stack.append(name)
            assert stack == ["fit", "run", template._step_task_name][: len(stack)]
        else:
            assert stack.pop() == name
    assert stack == []
    assert recorder.count_tasks(template._step_task_name) > 0


def test_each_iteration_has_the_centers_of_lloyds_algorithm(xp):
    rows = X[:40].astype(xp.float)
    recorder = Recorder(stop_task="iteration", stop_id=1)
    model = KMeans(3, init=xp.asarray(rows[:3])).set_callbacks(recorder).fit(xp.asarray(rows))
    assert (model.n_iter_, model.converged_, recorder.count_tasks("iteration")) == (2, False, 2)
    oracle.assert_exact_model(model, rows)
    for n_iter, snapshot in enumerate(recorder.models, 1):
        assert (snapshot.n_iter_, type(snapshot.cluster_centers_)) == (n_iter, type(model.cluster_centers_))
        expected = oracle.run_lloyd(rows, rows[:3], max_iter=n_iter)[0]
        assert_allclose(to_numpy(snapshot.cluster_centers_), expected, atol=1e-5)


def test_there_is_one_task_per_step():
    recorder = Recorder()
    assert KMeans(4, init=X[:4]).set_callbacks(recorder).fit(X).n_iter_ == recorder.count_tasks("iteration")
    model = MiniBatchKMeans(4, batch_size=64, random_state=0).set_callbacks(recorder).fit(X)
    assert model.n_steps_ == recorder.count_tasks("batch")
    model.partial_fit(X)
    assert recorder.count_tasks("partial_fit") == 1
    BisectingKMeans(5, random_state=0).set_callbacks(recorder).fit(X)
    assert recorder.count_tasks("split") == 4


def test_fitted_estimator_has_nothing_from_an_earlier_fit_and_can_be_saved(tmp_path):
    recorder = Recorder()
    KMeans(4, random_state=0).fit(pd.DataFrame(X, columns=list("abc"))).set_callbacks(recorder).fit(X[:, :2])
    snapshot = recorder.models[0]
    assert not {"labels_", "inertia_", "feature_names_in_", "_skl_callbacks"} & vars(snapshot).keys()
    snapshot.save(tmp_path / "model.xpm")
    for restored in xpmeans.load(tmp_path / "model.xpm"), pickle.loads(pickle.dumps(snapshot)):
        assert_array_equal(restored.predict(X[:, :2]), oracle.find_nearest_centers(X[:, :2], snapshot.cluster_centers_))


def test_training_a_fitted_estimator_does_not_change_the_fit():
    class Trainer(FitCallback):
        def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
            fitted_estimator.set_params(reassignment_ratio=0.9).partial_fit(X)

    template = CASES["minibatch"][0]
    assert_same_model(clone(template).set_callbacks(Trainer()).fit(X), clone(template).fit(X))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["kmeans", "restarts", "fast", "cosine", "nan", "minibatch", "bisecting", "mixed"])
def test_stopping_early_leaves_exact_labels_and_no_warning(name):
    template, rows = CASES[name]
    recorder = Recorder(stop_task=template._step_task_name)
    model = clone(template).set_callbacks(recorder).fit(rows)
    assert recorder.count_tasks(template._step_task_name) == recorder.count_tasks("run")
    assert_array_equal(model.labels_, model.predict(rows))
    assert model.inertia_ == pytest.approx(-model.score(rows))
    if name not in ("cosine", "nan", "mixed"):
        oracle.assert_exact_model(model, rows)
    assert len(model.cluster_centers_) == (2 if name == "bisecting" else template.n_clusters)


def test_stopping_a_run_skips_the_remaining_runs():
    recorder = Recorder(stop_task="run", stop_id=1)
    model = KMeans(4, n_init=5, effort="plain", random_state=0).set_callbacks(recorder).fit(X)
    assert recorder.count_tasks("run") == 2
    assert_same_model(model, KMeans(4, n_init=2, effort="plain", random_state=0).fit(X))


@pytest.mark.filterwarnings("error")
def test_stopping_many_problems_gives_the_remaining_ones_one_iteration(monkeypatch):
    monkeypatch.setattr(multi_fit, "MAX_BATCHED_VALUES", 0)  # one problem per task
    recorder = Recorder(stop_task="batch")
    template = MultiKMeans(4, effort="plain", random_state=0, n_threads=1)
    model = clone(template).set_callbacks(recorder).fit(PROBLEMS)
    assert recorder.count_tasks("batch") == 1
    assert model.n_iter_.tolist() == [template.fit(PROBLEMS).n_iter_[0], 1, 1, 1, 1, 1]
    for rows, centers, labels in zip(PROBLEMS, model.cluster_centers_, model.labels_, strict=True):
        assert_array_equal(labels, oracle.find_nearest_centers(rows, centers))


@each_case
def test_error_in_a_callback_tears_it_down_and_leaves_the_estimator_unfitted(template, rows):
    recorder = Recorder(failing_task=template._step_task_name)
    model = clone(template).set_callbacks(recorder)
    with pytest.raises(KeyError, match=template._step_task_name):
        model.fit(rows)
    assert recorder.events[-1] == ("teardown", "fit")
    assert vars(model.set_callbacks()).keys() == vars(template).keys()


def test_invalid_input_tears_the_callbacks_down():
    recorder = Recorder()
    with pytest.raises(ValueError, match="NaN"):
        KMeans(5).set_callbacks(recorder).fit(X_WITH_NAN)
    assert recorder.events[-1] == ("teardown", "fit")


def test_invalid_callback_and_unknown_keyword_are_rejected():
    with pytest.raises(TypeError, match="FitCallback"):
        KMeans().set_callbacks(print)
    with pytest.raises(TypeError, match="unexpected keyword argument 'weights'"):
        KMeans().fit(X, weights=X[:, 0])
    with sklearn.config_context(enable_metadata_routing=True), pytest.raises(TypeError, match="weights"):
        KMeans().set_callbacks(Recorder()).fit(X, weights=X[:, 0])


@pytest.mark.parametrize("method", ["fit", "fit_predict", "fit_transform"])
def test_scoring_monitor_gets_validation_data_through_a_pipeline(method):
    X_val = X[200:]
    y_val = X_val[:, 0] > 0
    with sklearn.config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_train=score_model, scoring_val=make_scorer(adjusted_rand_score))
        monitor.set_on_fit_task_end_request(X_val=True, y_val=True)
        model = KMeans(4, init=X[:4], tol=0).set_callbacks(monitor)
        getattr(make_pipeline(model), method)(X[:200], X_val=X_val, y_val=y_val)
    log = monitor.get_logs()
    train_scores = [row["score"] for row in log.train_scores if row["task_name"] == "iteration"]
    assert_allclose(train_scores[:-1], -model.history_["inertia"][1:])
    assert len(log.val_scores) == model.n_iter_ + 2
    assert log.val_scores[-1]["score"] == adjusted_rand_score(y_val, model.predict(X_val))


def test_callback_gets_the_sample_weight():
    received = []

    class WeightRecorder(FitCallback):
        def _accept_sample_weight(self, hook_name):
            return hook_name == "on_fit_task_end"

        def on_fit_task_end(self, estimator, context, *, sample_weight=None):
            received.append(sample_weight)

    weights = np.arange(len(X))
    model = KMeans(4, init=X[:4]).set_callbacks(WeightRecorder()).fit(X, sample_weight=weights)
    assert [value is weights for value in received] == [True] * (model.n_iter_ + 2)


@pytest.mark.filterwarnings("error")
def test_callbacks_propagate_from_meta_estimators():
    recorder = PropagatedRecorder()
    pipeline = make_pipeline(StandardScaler(), BisectingKMeans(random_state=0))
    search = GridSearchCV(pipeline, {"bisectingkmeans__n_clusters": [2, 4]}, cv=2).set_callbacks(recorder).fit(X)
    assert recorder.count_tasks("split") == 2 * (1 + 3) + 3
    assert [event for event, _ in recorder.events if event in ("setup", "teardown")] == ["setup", "teardown"]
    assert not hasattr(search.best_estimator_[-1], "_skl_callbacks")


def test_progress_bar_shows_the_runs(capsys):
    pytest.importorskip("rich", reason="rich is not installed")
    make_pipeline(KMeans(4, n_init=2, random_state=0)).set_callbacks(ProgressBar()).fit(X)
    assert "KMeans - run #1" in capsys.readouterr().out


def test_clone_and_pickle_keep_callbacks_and_save_omits_them(tmp_path):
    model = KMeans(4, random_state=0).set_callbacks(Recorder()).fit(X)
    assert clone(model)._skl_callbacks[0] is model._skl_callbacks[0]
    assert pickle.loads(pickle.dumps(model)).fit(X)._skl_callbacks[0].count_tasks("fit") == 2
    model.save(tmp_path / "model.xpm")
    loaded = xpmeans.load(tmp_path / "model.xpm")
    assert not hasattr(loaded, "_skl_callbacks")
    assert_array_equal(loaded.predict(X), model.labels_)


def test_fit_without_callbacks_does_not_import_them():
    program = "import sys, xpmeans; xpmeans.KMeans(2).fit([[0, 1], [1, 2]]); print('sklearn.callback' in sys.modules)"
    assert oracle.run_python(program, XPMEANS_BACKEND="array_api").strip() == "False"
