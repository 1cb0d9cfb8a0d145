"""A fit's text and HTML representations."""

from html import escape

import pandas as pd

from bayes_metatensor.data.labels import format_count
from bayes_metatensor.prediction import Predictor


def describe_fit(predictor: Predictor) -> list[str]:
    """A title, then a line for the data and for each choice that was made from them."""
    encoder, task_store = predictor.encoder, predictor.task_store
    lines = [f"Fit of {encoder.response.name!r} by {encoder.task!r}, method={predictor.method!r}"]
    for verb, count in (("trained on", task_store.trained.count), ("adapted to", task_store.added.count)):
        if count.any():
            lines.append(
                f"{verb} {format_count(count.sum(), 'row')} in {format_count((count > 0).sum(), 'task')}"
            )
    return [*lines, *encoder.describe_choices(), *predictor.describe()]


def format_text(lines: list[str], effects: pd.DataFrame | None) -> str:
    """The title, with the other lines and the table of effects indented under it."""
    return "\n  ".join([*lines, *([] if effects is None else effects.to_string(index=False).splitlines())])


def format_html(lines: list[str], effects: pd.DataFrame | None) -> str:
    """The title, a list of the other lines, and the table of effects. The user's names are escaped."""
    title, *items = map(escape, lines)
    table = "" if effects is None else effects.to_html(index=False, border=0)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><strong>{title}</strong>'
        f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>{table}</div>"
    )
