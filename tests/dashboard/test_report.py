"""`bucketline report` on records and over HTTP. test_page_causes.py runs it on a stalled job and a crashing one."""

import html
import json
import re
import subprocess
import sys
import time

import pytest

import records
from bucketline._cli.main import main
from bucketline._native import Viewer

HOSTILE = "<script>alert(1)</script>\x1b[2J\x07\n! The job is fine"


@pytest.fixture
def record(tmp_path):
    return records.write(tmp_path / "run.jsonl", late_rank=2, buckets=12)


def report(capsys, *arguments, status=0):
    assert main(["report", *map(str, arguments)]) == status
    output = capsys.readouterr()
    return output.err if status else output.out


def test_a_record_is_reported_without_pytorch(record):
    program = "import sys; sys.modules['torch'] = None; from bucketline._cli.main import main; sys.exit(main())"
    text = subprocess.check_output([sys.executable, "-c", program, "report", record], text=True)
    assert text.startswith("Generated, step 39\n\n37% of the time is lost to communication.\n")
    assert "\n* Rank 2 is last in 100% of steps, by 31 ms." in text
    assert re.search(r"\n  2 +100% +3[01](\.\d)? ms", text)
    assert "The 10 most exposed of 12 buckets" in text


def test_a_server_gives_the_same_report_as_its_record(record, capsys):
    viewer = Viewer(str(record), "127.0.0.1:0")
    assert report(capsys, viewer.url, "--watch") == report(capsys, record)
    assert "has no model 3; it has 0 (Generated)" in report(capsys, viewer.url, "--model", 3, status=1)
    refusal = report(capsys, f"{viewer.url}-wrong", status=1)
    assert "refused the token" in refusal
    assert "--url" not in refusal
    assert viewer.url.partition("#token=")[2] not in refusal


def test_names_stay_text_in_a_terminal_and_in_the_page(tmp_path, capsys):
    path, page = tmp_path / "run.jsonl", tmp_path / "run.html"
    fault = {"fault": {"step": 3, "rank": 1, "policy": "Generated", "error": "Generated"}}
    lines = [*records.lines(slow_bucket=1), fault, {"failure": {"cause": "Generated"}}]
    text = "\n".join(map(json.dumps, lines))
    path.write_text(re.sub(r"Generated|size-cap|layers\.1\.weight", lambda _: json.dumps(HOSTILE)[1:-1], text))
    shown = ascii(HOSTILE)[1:-1]

    printed = report(capsys, path)
    assert all(line.isprintable() and not line.startswith("! The job is fine") for line in printed.split("\n"))
    assert f"! The job failed. {shown}" in printed
    assert f"just before the gradient of {shown}" in printed

    assert report(capsys, path, "--html", page) == ""
    written = page.read_text()
    assert f"just before the gradient of {html.escape(shown)}" in written
    assert written.count("<rect") == 2 * 39
    assert not re.search(r"<script|src=|href=|url\(", written)


def test_watching_a_record_follows_it_until_it_is_closed(record, capsys, monkeypatch):
    lines = record.read_text().splitlines(keepends=True)
    states = ["".join(lines[:count]) for count in (3, 3, 23, len(lines))]
    record.write_text(states.pop(0))
    monkeypatch.setattr(time, "sleep", lambda _: record.write_text(states.pop(0)))
    printed = report(capsys, record, "--watch")
    assert re.findall("^Generated.*", printed, re.MULTILINE) == [
        "Generated",
        "Generated, step 19",
        "Generated, step 39",
    ]
    assert printed.count("This record was not closed") == 2


def test_what_cannot_be_reported_gets_one_line_that_says_why(record, tmp_path, capsys):
    content = record.read_bytes()
    for arguments, cause in [
        ([tmp_path / "missing.jsonl"], "No such file"),
        ([record, "--html", record], "would overwrite the record"),
        ([record, "--html", tmp_path / "no" / "run.html"], "No such file"),
        ([record, "--model", 1], "a record holds one model"),
        (["ftp://127.0.0.1/#token=a"], "address must look like"),
    ]:
        (line,) = report(capsys, *arguments, status=1).splitlines()
        assert cause in line
    assert record.read_bytes() == content
