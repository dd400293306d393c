"""How results show themselves in a notebook."""

from collections.abc import Iterable, Sequence
from html import escape

_MOST_ROWS = 50


def cell(value: object) -> str:
    return "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """All text is escaped, as class names and paths are the user's."""

    def line(tag: str, values: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell(value))}</{tag}>" for value in values) + "</tr>"

    lines = [line("td", row) for row in rows]
    if len(lines) > _MOST_ROWS:
        lines[_MOST_ROWS:] = [line("td", [f"and {len(lines) - _MOST_ROWS:,} more"])]
    # Jupyter would typeset what lies between two dollar signs.
    table = f"<table><thead>{line('th', header)}</thead><tbody>{''.join(lines)}</tbody></table>"
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>{table}</div>'
