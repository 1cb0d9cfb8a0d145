"""An array that xarray can hold before its values are computed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class LazyArray(NDArrayOperatorsMixin):
    """A float array whose values are computed when first read. It follows NumPy's duck array protocols."""

    def __init__(self, compute_values: Callable[[], np.ndarray], shape: tuple[int, ...]) -> None:
        self._compute_values = compute_values
        self.shape, self.ndim, self.size, self.dtype = shape, len(shape), int(np.prod(shape)), np.dtype(float)
        self.nbytes = self.size * self.dtype.itemsize

    @cached_property
    def _values(self) -> np.ndarray:
        return np.array(self._compute_values()).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype, copy=copy)

    def __array_function__(self, function: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_load_arrays(args), **_load_arrays(kwargs))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_load_arrays(args), **_load_arrays(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._values, name)

    def __getitem__(self, key: Any) -> Any:
        return self._values[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._values[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the values, since the function that computes them may be a closure."""
        return np.array, (self._values,)

    def __deepcopy__(self, memo: dict) -> Any:
        return self._values.copy() if "_values" in vars(self) else LazyArray(self._compute_values, self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return repr(self._values) if "_values" in vars(self) else "(computed when first read)"

    def _repr_inline_(self, max_width: int) -> str:
        return "..."


def _load_arrays(value: Any) -> Any:
    """``value`` with each `LazyArray` in it replaced by its values."""
    if isinstance(value, list | tuple):
        return type(value)(map(_load_arrays, value))
    if isinstance(value, dict):
        return {name: _load_arrays(item) for name, item in value.items()}
    return value._values if isinstance(value, LazyArray) else value
