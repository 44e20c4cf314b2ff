"""A report for a terminal."""

from ..._support.command import printable
from .content import Report, Table


def one_line(text: str) -> str:
    """A name may hold a line break, and must not pass for a line of the report."""
    return printable(text).replace("\n", "\\n")


def as_text(report: Report) -> str:
    paragraphs = [[report.title], [f"! {notice}" for notice in report.notices], [report.headline, *report.details]]
    paragraphs += [[f"* {text}", f"  {advice}"] for text, advice in report.findings]
    paragraphs += [_table(table) for table in report.tables]
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in paragraphs if lines)


def _table(table: Table) -> list[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return [table.title, *(f"  {line}".rstrip() for line in lines)]
