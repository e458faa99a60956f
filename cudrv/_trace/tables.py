"""Tables for the terminal and for HTML, in which every cell stays text. The first `numeric` columns align right."""

from collections.abc import Sequence

from cudrv._trace import printable


def text_table(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: int) -> str:
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if index < numeric else str.ljust for index in range(len(widths))]
    return "\n".join(
        "".join("  " + pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True)).rstrip()
        for row in cells
    )


def html_table(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: int, caption: str = "") -> str:
    from html import escape

    def row_of(tag: str, cells: Sequence[str]) -> str:
        sides = ["right" if index < numeric else "left" for index in range(len(cells))]
        parts = (
            f'<{tag} style="text-align:{side}">{escape(printable(cell))}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    title = f"<caption>{escape(caption)}</caption>" if caption else ""
    body = "".join(row_of("td", row) for row in rows)
    return f"<table>{title}<thead>{row_of('th', headings)}</thead><tbody>{body}</tbody></table>"
