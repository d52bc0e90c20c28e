"""Access to fitted models and pipelines. They are duck-typed, because this layer cannot import the estimators."""

from typing import Any

from xpmeans._backends.metric import EUCLIDEAN, Metric


def split_pipeline(model: Any) -> tuple[list[Any], Any]:
    """Return the transformers and the final estimator of a scikit-learn pipeline, or `([], model)` for other input."""
    if not hasattr(type(model), "named_steps"):
        return [], model
    *transformers, final_step = (step for _, step in model.steps)
    nested_transformers, estimator = split_pipeline(final_step)
    return [step for step in transformers if step not in (None, "passthrough")] + nested_transformers, estimator


def get_fitted_attribute(value: Any, attribute: str, parameter_name: str) -> Any:
    """Return `attribute` of `value` if it has one, and otherwise `value`. Raise for an estimator that lacks it."""
    if not hasattr(type(value), "fit"):
        return getattr(value, attribute, value)
    estimator = split_pipeline(value)[1]
    if not hasattr(estimator, attribute):
        remedy = "pass an array instead" if hasattr(estimator, "n_features_in_") else "fit it first"
        raise ValueError(f"{parameter_name} is a {type(estimator).__name__} without {attribute}; {remedy}.")
    return getattr(estimator, attribute)


def get_model_metric(model: Any) -> Metric:
    """Return the metric of an xpmeans estimator, and the Euclidean metric for other input."""
    return model._get_metric() if hasattr(type(model), "_get_metric") else EUCLIDEAN


def is_mixed_model(model: Any) -> bool:
    """Return whether `model` is a `MixedKMeans`."""
    return hasattr(type(model), "_get_fill_values")


def resolve_silhouette_input(X: Any, model: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return `X` in the feature space of the fitted `model`, and `options` with the model's metric as the default."""
    transformers, estimator = split_pipeline(model)
    if options.get("metric") != "precomputed":
        for transformer in transformers:
            X = transformer.transform(X)
    if "metric" in options:
        return X, options
    if is_mixed_model(estimator):
        X = estimator._adapt_inference_input(X)
    metric = get_model_metric(estimator)
    if metric.is_cosine:
        return X, {"metric": "cosine"} | options
    return X, options if metric.p == 2 else {"metric": "minkowski", "p": metric.p} | options
