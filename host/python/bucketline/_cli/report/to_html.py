"""A report as one page, which has no script and fetches nothing."""

import html

from .content import Report, Table, duration
from .to_text import one_line

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; }
body { max-width: 60em; margin: 2em auto; padding: 0 1em; font: 15px/1.5 system-ui, sans-serif; }
h1, h2, p, li { overflow-wrap: anywhere; }
h1 { font-size: 1.1em; }
h3 { margin: 1.6em 0 0.4em; font-size: 1em; }
.notice, li { margin: 0.6em 0; padding: 0.3em 0.8em; border-left: 3px solid #d55e00; }
.notice { background: #d55e0022; font-weight: 600; }
ol { padding: 0; list-style: none; }
li strong { display: block; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: 0.2em 1.4em 0.2em 0; border-bottom: 1px solid #8884; text-align: left; }
svg { width: 100%; height: 140px; border-bottom: 1px solid #888; }
</style>"""
_STEP_COLOUR, _EXPOSED_COLOUR = "#8a96a8", "#d55e00"


def as_html(report: Report) -> str:
    findings = "".join(f"<li>{_tag('strong', text)}{_escape(advice)}</li>" for text, advice in report.findings)
    parts = [
        _HEAD,
        _tag("title", f"{report.title} · bucketline"),
        _tag("h1", report.title),
        *(f'<p class="notice">{_escape(notice)}</p>' for notice in report.notices),
        _tag("h2", report.headline),
        *(_tag("p", line) for line in report.details),
        f"<ol>{findings}</ol>",
        _chart(report.step_times),
        *map(_table, report.tables),
        "</html>\n",
    ]
    return "\n".join(parts)


def _escape(text: str) -> str:
    return html.escape(one_line(text))


def _tag(name: str, text: str) -> str:
    return f"<{name}>{_escape(text)}</{name}>"


def _table(table: Table) -> str:
    header = "".join(_tag("th", cell) for cell in table.header)
    rows = "".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in table.rows)
    return f'{_tag("h3", table.title)}<div class="table"><table><tr>{header}</tr>{rows}</table></div>'


def _chart(step_times: list[tuple[int, float, float]]) -> str:
    """A bar a step, with its exposed part at the bottom."""
    if not step_times:
        return ""
    longest_us = max(1.0, *(step_us for _, step_us, _ in step_times))
    bars = []
    for position, (step, step_us, exposed_us) in enumerate(step_times):
        hint = _tag("title", f"Step {step:,}: {duration(step_us)}, of which {duration(exposed_us)} exposed")
        for us, colour in ((step_us, _STEP_COLOUR), (exposed_us, _EXPOSED_COLOUR)):
            height = 100 * us / longest_us
            place = f'x="{position}" y="{100 - height:.2f}" width="0.8" height="{height:.2f}"'
            bars.append(f'<rect {place} fill="{colour}">{hint}</rect>')
    steps = f"{step_times[0][0]:,} to {step_times[-1][0]:,}"
    title = f"Steps {steps}, with exposed time in orange; the longest took {duration(longest_us)}"
    box = f'viewBox="0 0 {len(step_times)} 100" preserveAspectRatio="none" role="img" aria-label="Step times"'
    return f"{_tag('h3', title)}<svg {box}>{''.join(bars)}</svg>"
