"""Export names from a package without importing their modules, so that prediction imports no JAX."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def export_lazily(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """A module ``__getattr__`` that reads each name from the submodule that ``modules`` gives for it."""

    def get_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return get_attribute
