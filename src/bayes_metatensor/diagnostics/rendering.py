"""Reports as text and as HTML. Users' labels stay text in both."""

from collections.abc import Iterable
from html import escape
from textwrap import fill

import pandas as pd


def render_text(parts: Iterable[str | pd.DataFrame]) -> str:
    """Wrapped paragraphs and aligned tables."""
    return "\n".join(fill(p, 110) if isinstance(p, str) else p.to_string(index=False) for p in parts)


def render_html(parts: Iterable[str | pd.DataFrame]) -> str:
    """Escaped paragraphs and tables. The classes stop MathJax from typesetting labels with dollar signs."""
    body = (f"<p>{escape(p)}</p>" if isinstance(p, str) else p.to_html(index=False, border=0) for p in parts)
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


class Printable:
    """A result that prints its `_get_parts` as text, and as HTML in a notebook."""

    def _get_parts(self) -> list[str | pd.DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return render_text(self._get_parts())

    def _repr_html_(self) -> str:
        return render_html(self._get_parts())
