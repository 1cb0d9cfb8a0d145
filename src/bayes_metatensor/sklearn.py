"""scikit-learn estimators for `MetaTensor`. They need the ``sklearn`` extra."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from bayes_metatensor.model import MetaTensor
from bayes_metatensor.models.priors import Priors

__all__ = ["MetaTensorClassifier", "MetaTensorRegressor"]

type ColumnKey = str | int


class _MetaTensorEstimator(BaseEstimator):
    """The conversion of ``X`` and ``y`` to rows, and the calls that both estimators share."""

    def _fit_model(self, X: Any, y: np.ndarray, **overrides: Any) -> Self:
        parameters = self.get_params(deep=False) | overrides
        rows = self._make_rows(X, y, reset=True)
        options = {name: parameters.pop(name) for name in ("method", "chains", "warmup", "draws")}
        seed = parameters.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        self.model_ = self._build_model(parameters)
        self.fit_ = self.model_.fit(rows, seed=seed, progress=False, **options)
        return self

    def _build_model(self, parameters: dict[str, Any]) -> MetaTensor:
        """The model, with every column index replaced by its name."""
        settings = {name: parameters.pop(name, None) for name in ("family", "rank")}
        settings |= {name: parameters.pop(name) for name in ("noise", "structure") if name in parameters}
        if (priors := parameters.pop("priors")) is not None:
            settings["priors"] = priors
        roles = {role: self._resolve_columns(role, value) for role, value in parameters.items()}
        if roles["features"] is not None:
            return MetaTensor("(y)", **roles, **settings)
        without_features: dict[str, Any] = roles | {"features": (), "smooth": ()}
        model = MetaTensor("(y)", **without_features, **settings)
        others = {model.task, *model.task_features, *model.shared_features, *model.family_columns.values()}
        others |= {name for columns in model.group_columns for name in columns} - {
            model.time,
            *roles["smooth"],
        }
        roles["features"] = [name for name in self._get_column_names() if name not in others]
        return MetaTensor("(y)", **roles, **settings)

    def _resolve_columns(self, role: str, value: Any) -> Any:
        if isinstance(value, list | tuple | range | np.ndarray):
            return [self._resolve_columns(role, item) for item in value]
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            return value
        if not -self.n_features_in_ <= value < self.n_features_in_:
            raise ValueError(
                f"{role} has the column index {value}, but X has n_features = {self.n_features_in_}."
            )
        return self._get_column_names()[value]

    def _get_column_names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", [f"x{i}" for i in range(self.n_features_in_)]))

    def _make_rows(self, X: Any, y: np.ndarray | None = None, *, reset: bool = False) -> Any:
        """``X`` under the column names of the fit, with ``y`` as a further column. Types are kept."""
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            X = check_array(X, dtype=None, ensure_min_samples=1 + reset, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        check_consistent_length(X, y)
        names = self._get_column_names()
        if not isinstance(frame, nw.DataFrame):
            return dict(zip(names, X.T, strict=True)) | ({} if y is None else {"(y)": y})
        frame = frame.rename(dict(zip(frame.columns, names, strict=True)))
        if y is not None:
            frame = frame.with_columns(nw.new_series("(y)", y, backend=frame.implementation))
        return frame.to_native()

    def _validate_target(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)

    def _predict_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.fit_.predict(self._make_rows(X))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        return tags


class MetaTensorRegressor(RegressorMixin, _MetaTensorEstimator):
    """`MetaTensor` as a scikit-learn regressor. A column is given by its name in ``X``, or by its index.

    Parameters
    ----------
    task
        The column of ``X`` that holds the task ids.
    features
        The columns whose slopes vary by task. By default, ``time`` and every column with no other role.
    task_features, shared_features, smooth, groups, time, family, trials, exposure, weights
        As for `MetaTensor`.
    noise, rank, structure, priors
        As for `MetaTensor`.
    method, chains, warmup, draws
        As for `MetaTensor.fit`.
    random_state
        The seed, or a ``numpy.random.RandomState`` to draw it from. None draws it from NumPy's global one.

    Attributes
    ----------
    model_, fit_
        The `MetaTensor`, and its `Fit` with every row that `partial_fit` added.
    """

    def __init__(
        self,
        task: ColumnKey,
        *,
        features: Sequence[ColumnKey] | None = None,
        task_features: Sequence[ColumnKey] = (),
        shared_features: Sequence[ColumnKey] = (),
        smooth: Sequence[ColumnKey] = (),
        groups: Sequence[ColumnKey | Sequence[ColumnKey]] = (),
        time: ColumnKey | Literal[False] | None = None,
        family: str | None = None,
        trials: ColumnKey | None = None,
        exposure: ColumnKey | None = None,
        weights: ColumnKey | None = None,
        noise: str = "task",
        rank: int | None = None,
        structure: str = "full",
        priors: Priors | None = None,
        method: str = "gibbs",
        chains: int | None = None,
        warmup: int | None = None,
        draws: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def fit(self, X: Any, y: Any) -> Self:
        """Learn what the tasks in ``X`` share, as `MetaTensor.fit` does."""
        return self._fit_model(X, self._validate_target(y))

    def partial_fit(self, X: Any, y: Any, new_rows: bool = False) -> Self:
        """Add rows of new or known tasks, as `Fit.adapt` does. An unfitted estimator is fitted to them."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        self.fit_ = self.fit_.adapt(self._make_rows(X, self._validate_target(y)), new_rows=new_rows)
        return self

    def predict(self, X: Any, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean of each row and, with ``return_std``, the sd of a new response there."""
        prediction = self._predict_rows(X)
        mean = np.array(prediction["mean"])
        return (mean, np.array(prediction["sd"])) if return_std else mean


class MetaTensorClassifier(ClassifierMixin, _MetaTensorEstimator):
    """`MetaTensor` with the Bernoulli family, as a scikit-learn classifier of two classes.

    Its parameters are those of `MetaTensorRegressor` that apply to that family.

    Attributes
    ----------
    classes_
        The two labels, sorted. The second is the event.
    model_, fit_
        The `MetaTensor`, and its `Fit` with every row that `partial_fit` added.
    """

    def __init__(
        self,
        task: ColumnKey,
        *,
        features: Sequence[ColumnKey] | None = None,
        task_features: Sequence[ColumnKey] = (),
        shared_features: Sequence[ColumnKey] = (),
        smooth: Sequence[ColumnKey] = (),
        groups: Sequence[ColumnKey | Sequence[ColumnKey]] = (),
        time: ColumnKey | Literal[False] | None = None,
        rank: int | None = None,
        priors: Priors | None = None,
        method: str = "gibbs",
        chains: int | None = None,
        warmup: int | None = None,
        draws: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def fit(self, X: Any, y: Any) -> Self:
        """Learn what the tasks in ``X`` share, as `MetaTensor.fit` does."""
        y = self._validate_target(y)
        check_classification_targets(y)
        classes, events = np.unique(y, return_inverse=True)
        if len(classes) != 2:
            raise ValueError(
                "Only binary classification is supported, and y must have both classes. It has "
                f"{len(classes)} class{'es' * (len(classes) > 1)}, not 2."
            )
        self._fit_model(X, events, family="bernoulli")
        self.classes_ = classes
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, new_rows: bool = False) -> Self:
        """Add rows of new or known tasks, as `Fit.adapt` does. An unfitted estimator is fitted to them.

        ``classes`` is accepted for scikit-learn's interface. The first rows must hold both classes.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        y = self._validate_target(y)
        if len(unknown := y[~np.isin(y, self.classes_)]):
            raise ValueError(
                f"y has {unknown.tolist()[0]!r}, which is not in classes_={self.classes_.tolist()}."
            )
        rows = self._make_rows(X, (y == self.classes_[1]).astype(int))
        self.fit_ = self.fit_.adapt(rows, new_rows=new_rows)
        return self

    def predict_proba(self, X: Any) -> Float[np.ndarray, "row 2"]:
        """The predictive probability of each of ``classes_``."""
        probability = np.array(self._predict_rows(X)["mean"])
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> np.ndarray:
        """The more probable class of each row."""
        index = self.predict_proba(X).argmax(axis=1)
        return self.classes_[index]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
