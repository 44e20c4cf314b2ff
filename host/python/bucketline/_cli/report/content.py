"""What a report says, whatever it is written as. No string here is escaped yet."""

import contextlib
import datetime
from dataclasses import dataclass
from typing import Any

SUMMARY_STEPS = 200
_STEPS_FOR_FINDINGS = 12
_MOST_ROWS = 10

Json = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Report:
    title: str
    notices: list[str]
    """A failure, a stall or a fault."""
    headline: str
    details: list[str]
    findings: list[tuple[str, str]]
    """What was measured, and what to try."""
    tables: list[Table]
    step_times: list[tuple[int, float, float]]
    """Each recent step with its time and its exposed time, in microseconds."""
    is_final: bool


def duration(us: float) -> str:
    if us < 999.5:
        return f"{us:.0f} µs"
    return f"{us / 1e3:.3g} ms" if us < 999_500 else f"{us / 1e6:,.2f} s"


def failure_notice(cause: str) -> str:
    return f"The job failed. {cause}"


def compose(model: Json, summary: Json, status: Json, plan: Json, history: list[Json]) -> Report:
    """The arguments are as the HTTP API gives them."""
    mean = summary["mean"]
    details = [f"Plan {plan['version']}: bucketing {plan['bucketing']}, reduction {plan['reduction']}."]
    headline = "No step has been timed yet."
    if mean is not None:
        headline = f"{_percent(summary['lost_share'])} of the time is lost to communication."
        rest_us = max(mean["step_us"] - mean["wait_before_us"] - mean["backward_us"] - mean["exposed_us"], 0)
        details.append(
            f"A step takes {duration(mean['step_us'])} on average over the last {summary['steps']}: "
            f"{duration(rest_us)} forward and the rest, {duration(mean['wait_before_us'])} waiting before backward, "
            f"{duration(mean['backward_us'])} backward, {duration(mean['exposed_us'])} exposed."
        )
    if summary["unseen_share"]:
        headline = f"At least {headline}" if mean is not None else headline
        details.append("The script makes collectives on another backend, whose waits cannot be seen.")
    if history and (ended := _time_of_day(history[-1]["ended_unix_us"])):
        details.append(f"The last step ended at {ended}.")
    if summary["skipped_steps"]:
        details.append(f"{summary['skipped_steps']} of those steps overflowed or were skipped.")
    if not summary["findings"]:
        is_early = summary["steps"] < _STEPS_FOR_FINDINGS
        details.append(f"Findings need {_STEPS_FOR_FINDINGS} steps." if is_early else "No single cause stands out.")
    timed = [tick for tick in history if tick["step_us"] is not None]
    return Report(
        title=f"{model['name']}, step {history[-1]['step']:,}" if history else str(model["name"]),
        notices=_notices(model, status),
        headline=headline,
        details=details,
        findings=[(str(finding["text"]), str(finding["advice"])) for finding in summary["findings"]],
        tables=[
            table
            for table in (_ranks(summary["ranks"], summary["job"]), _buckets(summary["buckets"], plan))
            if table.rows
        ],
        step_times=[(int(tick["step"]), float(tick["step_us"]), float(tick["exposed_us"])) for tick in timed],
        is_final=bool(model["ended"] or status["failure"]),
    )


def _time_of_day(unix_us: int | None) -> str | None:
    """None in an old record, and for a time that no calendar has."""
    if unix_us is not None:
        with contextlib.suppress(OverflowError, ValueError, OSError):
            return f"{datetime.datetime.fromtimestamp(unix_us / 1e6, datetime.timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    return None


def _notices(model: Json, status: Json) -> list[str]:
    notices = []
    if status["failure"]:
        notices.append(failure_notice(status["failure"]))
    elif status["stalled"]:
        notices.append(f"The job is stalled. {status['text']}")
    if fault := status["fault"]:
        cause = fault["latest"]["error"].partition("\n")[0]
        notices.append(f"{fault['text']} The cause: {cause}")
    if model["record"] and not model["ended"]:
        notices.append("This record was not closed. Its job was killed, or is still running.")
    return notices


def _ranks(ranks: list[Json], job: Json | None) -> Table:
    hosts = {rank: str(host["name"]) for host in (job["hosts"] if job else ()) for rank in host["ranks"]}

    def cells(rank: Json) -> list[str]:
        times = [duration(rank[key]) for key in ("late_us", "wait_before_us", "backward_us", "exposed_us")]
        late_in, host = _percent(rank["late_share"]), hosts.get(rank["rank"], "-")
        return [str(rank["rank"]), late_in, *times, _norm(rank["gradient_norm"]), host]

    latest = sorted(ranks, key=lambda rank: -rank["late_share"] * rank["late_us"])[:_MOST_ROWS]
    title = "Ranks" if len(ranks) <= _MOST_ROWS else f"The {_MOST_ROWS} latest of {len(ranks):,} ranks"
    rows = [cells(rank) for rank in sorted(latest, key=lambda rank: rank["rank"])]
    header = ["rank", "late in", "late by", "waits before", "backward", "exposed", "norm", "host"]
    return Table(f"{title} (medians)", header, rows)


def _buckets(buckets: list[Json], plan: Json) -> Table:
    is_lossy = any(row["bytes_saved"] is not None for row in buckets)

    def cells(row: Json) -> list[str]:
        bucket = plan["buckets"][row["bucket"]]
        first, *more = bucket["parameters"] or [""]
        times = [duration(us) for us in (row["transfer_us"]["p50"], row["wait_us"], row["exposed_us"])]
        names = f"{first} and {len(more):,} more" if more else str(first)
        sizes = [_size(bucket["bytes"]), _size(row["bytes_sent"])]
        saved = "-" if row["bytes_saved"] is None else _size(row["bytes_saved"])
        losses = [saved, "-" if row["error"] is None else f"{100 * row['error']:.3g}%"] if is_lossy else []
        return [str(row["bucket"]), *sizes, *losses, *times, _norm(row["norm"]), names]

    worst = sorted(buckets, key=lambda row: (-row["exposed_us"], -row["transfer_us"]["p50"]))[:_MOST_ROWS]
    title = "Buckets" if len(buckets) <= _MOST_ROWS else f"The {_MOST_ROWS} most exposed of {len(buckets):,} buckets"
    rows = [cells(row) for row in sorted(worst, key=lambda row: row["bucket"])]
    losses = ["saved", "error"] if is_lossy else []
    header = ["bucket", "size", "sent", *losses, "transfer", "waiting", "exposed", "norm", "parameters"]
    return Table(f"{title} (medians)", header, rows)


def _norm(norm: float | None) -> str:
    return "-" if norm is None else f"{norm:.3g}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"
