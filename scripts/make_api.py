"""Write docs/api.md from the docstrings of the public names."""

import dataclasses
import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path
from textwrap import dedent

PACKAGE = "bayes_metatensor"
# The names to document from each module; None stands for all of its public ones.
MODULES = {
    "": None,
    ".diagnostics": ["Report", "ResidualReport", "Comparison", "Plots"],
    ".sklearn": None,
    ".datasets": None,
    ".estimators": None,
    ".models": None,
    ".inference": ["Posterior", "StructuredGibbs", "non_centred"],
}
FIRST = ("MetaTensor", "Fit", "load", "Priors", "evaluate", "Evaluation")
HEAD = "# API reference\n\nGenerated from the docstrings by `python scripts/make_api.py`."


def reference():
    """The whole page."""
    parts = [HEAD]
    for suffix, names in MODULES.items():
        module = import_module(PACKAGE + suffix)
        parts += [f"## `{module.__name__}`", markdown(module)]
        for name in sorted(names or module.__all__, key=lambda name: [*FIRST, name].index(name)):
            if not inspect.ismodule(value := getattr(module, name)):
                parts += entry(name, value, "###")
                parts += [part for member in members(value) for part in entry(*member, "####")]
    return "\n\n".join(filter(None, parts)) + "\n"


def members(value):
    """A class's own public methods and properties that have a docstring."""
    kinds = (property, cached_property, classmethod, type(members))
    for name, member in vars(value).items() if inspect.isclass(value) else ():
        if not name.startswith("_") and isinstance(member, kinds) and member.__doc__:
            yield f"{value.__name__}.{name}", getattr(value, name)


def entry(name, value, heading):
    # Results are made by the library, so their constructors are of no use to a reader.
    made_by_users = not inspect.isclass(value) or not value.__doc__.startswith("What `")
    shown = callable(value) and made_by_users and not (inspect.isclass(value) and issubclass(value, Warning))
    return [f"{heading} `{name}`", f"`{name}({arguments(value)})`" if shown else "", markdown(value)]


def arguments(value):
    """The parameters, without annotations, whose text differs between versions of Python."""
    signature, parameters = inspect.signature(value), []
    for parameter in signature.parameters.values():
        if parameter.name != "self":
            parameters.append(
                parameter.replace(annotation=parameter.empty, default=default(parameter.default))
            )
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))[1:-1]


class Text(str):
    __repr__ = str.__str__


def default(value):
    if inspect.isfunction(value):
        return Text(value.__name__)
    if dataclasses.is_dataclass(value):
        return Text(f"{type(value).__name__}()")
    return Text("...") if repr(value) == "<factory>" else value


def markdown(value):
    """A numpydoc docstring, with each section as a list."""
    text = inspect.cleandoc(value.__doc__).replace("``", "`")
    text = re.sub(r"\n*::\n\n((?:    .*\n?|\n(?=    ))+)", literal_block, text)
    summary, *sections = re.split(r"(?m)^(\w[\w ]*)\n-{3,}\n", text)
    parts = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title != "Notes":
            body = "\n".join(map(item, re.split(r"\n(?=\S)", body.strip())))
        parts.append(f"*{title}*\n\n{body.strip()}")
    return "\n\n".join(parts)


def literal_block(match):
    return f"\n\n```text\n{dedent(match[1]).strip()}\n```\n"


def item(text):
    head, _, description = text.partition("\n")
    name, _, kind = head.partition(" : ")
    label = f"- `{name}` ({kind})" if kind else f"- `{name}`"
    return f"{label}: {' '.join(description.split())}" if description else label


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "api.md").write_text(reference(), "utf-8")
