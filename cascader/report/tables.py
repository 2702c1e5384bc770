"""The one look that all terminal tables share."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import cast

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cascader.names import printable, shorten

WIDE_COLUMNS = 110  # from here on, tables have room for every column and for exact figures
INDENT = 2
MOST_NAME_COLUMNS = 64

Cell = str | Text


class _Table(Table):
    """Rich measures and wraps each cell many times over. Where all fit, padding them is enough."""

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        if (lines := self._lines_within(options.max_width)) is None:
            return super().__rich_measure__(console, options)
        return Measurement(lines[0].cell_len, lines[0].cell_len)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if (lines := self._lines_within(options.max_width)) is None:
            return super().__rich_console__(console, options)
        return (segment for line in lines for segment in line.render(console, end="\n"))

    def _lines_within(self, columns: int) -> list[Text] | None:
        return self._lines if self._lines and self._lines[0].cell_len <= columns else None

    @cached_property
    def _lines(self) -> list[Text]:
        """All of one length."""
        padded = []
        for column in self.columns:
            cells = cast(list[Text], [*[column.header] * self.show_header, *column.cells])
            width = max((cell.cell_len for cell in cells), default=0)
            pairs = ((cell, " " * (width - cell.cell_len)) for cell in cells)
            padded.append([pair[::-1] if column.justify == "right" else pair for pair in pairs])
        gap = " " * self.padding[1]
        rows = (
            [part for pair in row for part in (gap, *pair)] for row in zip(*padded, strict=True)
        )
        lines = [Text.assemble(*parts[1:]) for parts in rows]
        if self.show_header:
            lines[0].stylize(self.header_style or "")
        return lines


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]], *, gap: int = 2) -> Table:
    """A header that starts with ">" is a column of numbers, and one with "~" is prose, which wraps.

    Other columns never wrap, and no cell is read as markup.
    """
    has_labels = any(map(_label, headers))
    grid = _Table(
        box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="dim", show_header=has_labels
    )
    for header in headers:
        grid.add_column(
            Text(_label(header)),
            justify="right" if header.startswith(">") else "left",
            no_wrap=not header.startswith("~"),
            overflow="fold" if header.startswith("~") else "ellipsis",
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    return grid


def named_table(
    cells: Mapping[str, Sequence[str]], columns: int, among: Iterable[str] = ()
) -> Table:
    """A table given column by column. Its "Name"s are cut to the room that the others leave.

    They stay distinct from one another and from the names `among`. Empty columns are left out.
    """
    cells = {header: column for header, column in cells.items() if header == "Name" or any(column)}
    gap = 2 if columns >= WIDE_COLUMNS or len(cells) < 7 else 1
    others = (max(map(len, (_label(h), *cells[h]))) + gap for h in cells if h != "Name")
    names = shorten(
        [*among, *cells["Name"]], min(MOST_NAME_COLUMNS, columns - INDENT - sum(others))
    )
    shown = {**cells, "Name": [names[name] for name in cells["Name"]]}
    return table(list(shown), zip(*shown.values(), strict=True), gap=gap)


def _label(header: str) -> str:
    return header.lstrip(">~")


def prose(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def bullets(sentences: Iterable[str], style: str = "") -> Table:
    return table(("", "~"), [("-", prose(sentence, style)) for sentence in sentences], gap=1)


def indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, INDENT), expand=False)


def section(title: str, *content: RenderableType, aside: str = "") -> Group:
    heading = Text.assemble("\n", (printable(title), "bold"), "  ", (printable(aside), "dim"))
    return Group(heading, *map(indented, content))
