"""`bucketline view`, and `policy check` on a record: records as they are found, whole or not."""

import codecs
import gzip
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pytest

import records
from bucketline._cli.main import main
from bucketline._native import Viewer
from dashboard_client import Client

# Written by a real job of 3 ranks. It never changes: every later release must open it.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "record-version-1.jsonl"
REAL = VERSION_1.read_bytes()
LINES = REAL.splitlines(keepends=True)


@pytest.fixture
def view(tmp_path):
    """Serves a record, in place of the one before."""
    viewers = []

    def start(content):
        path = tmp_path / "my run é.jsonl"
        path.write_bytes(content) if isinstance(content, bytes) else records.write(path, **content)
        viewers[:] = [Viewer(str(path), "127.0.0.1:0")]
        return Client(viewers[0].url)

    yield start
    viewers.clear()


def numbers(client, route):
    return [entry["step"] for entry in client.get(f"models/0/{route}")]


def test_the_command_serves_a_record_without_pytorch_until_ctrl_c():
    program = "import sys; sys.modules['torch'] = None; from bucketline._cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "view", VERSION_1, "--address", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            models = Client(process.stdout.readline().split()[-1]).get("models")
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (130, "")
        finally:
            process.kill()
    facts = {"record": True, "can_change": False, "ended": True, "failure": None, "first_step": 0, "last_step": 15}
    assert models == [{"run": models[0]["run"], "number": 0, "name": "Sequential", **facts}]


def test_a_record_of_version_1_reads_as_it_was_written(view):
    client = view(REAL)
    written = next(line["step"] for line in map(json.loads, LINES) if "step" in line and line["step"]["step"] == 7)
    (rank,) = client.get("models/0/steps?step=7&rank=2")[0]["ranks"]
    fields = [
        "first_us",
        "ready_us",
        "start_us",
        "met_us",
        "end_us",
        "bytes_sent",
        "last_parameter",
        "rows",
        "strategy",
    ]
    assert [[bucket[field] for field in fields] for bucket in rank["buckets"]] == written["ranks"][2]["buckets"]
    swaps = client.get("models/0/swaps")
    assert [(swap["step"], swap["reduction"]["name"]) for swap in swaps] == [(0, "mean"), (3, "half")]
    assert [tick["step"] for tick in client.get("models/0/history") if tick["skipped"]] == [1]
    assert client.get("models/0/summary")["findings"][0]["text"].startswith("Rank 2 is last in 100% of steps")


def test_a_record_from_before_the_norms_lacks_only_what_was_added(view):
    client = view(REAL)
    summary, tick = client.get("models/0/summary"), client.get("models/0/history")[-1]
    assert (summary["job"], summary["lost_share"]) == (None, summary["exposed_share"])
    assert (tick["ended_unix_us"], tick["gradient_norm"], client.get("models/0/norms")) == (None, None, [])


def test_a_record_with_health_reads_as_it_was_written(view):
    """A real job wrote it, in which rank 1 was late before a barrier, and rank 2 skipped a batch and then had a NaN."""
    content = VERSION_1.with_stem("record-version-1-health").read_bytes()
    client, lines = view(content), [*map(json.loads, content.splitlines())]
    summary = client.get("models/0/summary")
    assert summary["job"] == lines[1]["job"]
    found = [(each["kind"], each["step"], each["rank"]) for each in summary["findings"]]
    assert found == [("nonfinite-gradient", 12, 2), ("skipped-batches", 4, 2), ("late-rank", None, 1)]
    written = next(line["step"] for line in lines if "step" in line and line["step"]["step"] == 7)
    (read,) = client.get("models/0/steps?step=7")
    assert read["ended_unix_us"] == written["ended_unix_us"]
    for rank, line in zip(read["ranks"], written["ranks"], strict=True):
        assert (rank["wait_before_us"], rank["buckets"][0]["norm"]) == (line["wait_before_us"], line["buckets"][0][10])


def test_a_record_is_read_only(view):
    client = view(REAL)
    for method, route in [("PUT", "models/0/policy"), ("POST", "models/0/preview"), ("PUT", "policies/mine")]:
        status, refusal = client.call(method, route, {"reduction": "half"})
        assert (status, "nothing can be changed" in refusal["error"]) == (409, True)
    assert client.get("policies") == []
    unknown = dict.fromkeys(["last_step_age_us", "failure", "fault"])
    assert client.get("models/0/status") == {"stalled": False, "text": "No job is running.", "ranks": [], **unknown}
    assert list(client.events()) == [("plan", client.get("models/0/plan")), ("end", {})]


def with_later_additions(line):
    """A new field in every object but the line's own and the empty ones, new columns, and a new kind of line."""
    ((kind, value),) = json.loads(line).items()
    value = json.loads(json.dumps(value), object_hook=lambda fields: fields and {"later": [1], **fields})
    for rank in value["ranks"] if kind == "step" else ():
        rank["buckets"] = [[*row, None, None, 7, {"later": [None]}] for row in rank["buckets"]]
    return json.dumps({kind: value}).encode() + b'\n{"later": {"step": 1}}\n'


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(codecs.BOM_UTF8 + REAL, id="bom"),
        pytest.param(REAL.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(b"\n" + REAL.replace(b"\n", b" \n\n"), id="blank-lines"),
        pytest.param(REAL.rstrip(), id="no-final-newline"),
        pytest.param(REAL + bytes(5000), id="zeros-after-a-power-cut"),
        pytest.param(b"".join(map(with_later_additions, LINES)), id="later-additions"),
    ],
)
def test_the_way_a_record_was_saved_changes_nothing(view, content):
    def answers(client):
        listed = {**client.get("models")[0], "run": None}
        return [listed, *(client.get(f"models/0/{route}") for route in ("steps", "summary", "swaps"))]

    assert answers(view(REAL)) == answers(view(content))


@pytest.mark.parametrize("ending", [b"", b"\n", bytes(100)], ids=["nothing", "newline", "zeros"])
def test_a_last_line_is_ignored_wherever_it_was_cut_off(view, ending):
    gap = {"parameter": 'é"\\\x01', "us": 5}
    rank = {**json.loads(LINES[-2])["step"]["ranks"][0], "longest_gap": gap}
    last = {"step": {"step": 15, "plan_version": 2, "loss_scale": 1.5e-7, "ranks": [rank]}}
    last = json.dumps(last, ensure_ascii=False, separators=(",", ":")).encode()
    for kept in range(len(last)):
        (model,) = view(b"".join(LINES[:-2]) + last[:kept] + ending).get("models")
        assert (model["last_step"], model["ended"]) == (14, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(LINES[0], "ends before its first plan", id="only-a-header"),
        pytest.param(LINES[0][:100], "ends before its first plan", id="half-a-header"),
        pytest.param(b'{"bucketline_record": {"version": 2}}\n', "version 2, but", id="newer"),
        pytest.param(REAL.replace(b"float32", b"float3"), "line 1 has the value `float3`", id="newer-type"),
        pytest.param(REAL.replace(b"all-gather", b"tree"), "line 5 has the value `tree`", id="newer-strategy"),
        pytest.param(REAL.replace(b"shape", b"size"), "not a run record", id="damaged-header"),
        pytest.param(REAL.replace(b",null,null]", b"]"), "line 5 is damaged: invalid length 7", id="short-row"),
        pytest.param(b'{"loss": 1.5}\n{"loss": 1.4}\n', "not a run record", id="other-json-lines"),
        pytest.param(b"step,loss\n1,1.5\n", "not a run record", id="csv"),
        pytest.param(gzip.compress(REAL), "not a run record", id="gzip"),
        pytest.param(REAL.decode().encode("utf-16"), "plain UTF-8", id="utf-16"),
        pytest.param(b"".join([*LINES[:5], b"{oops\n", *LINES[5:]]), "line 6 is damaged", id="damaged"),
        pytest.param(b"".join([*LINES[:5], b'{"step": {}}\n', *LINES[5:]]), "missing field", id="incomplete"),
        pytest.param(REAL.rstrip() + b",", f"line {len(LINES)} is damaged", id="damaged-at-the-end"),
        pytest.param(REAL + LINES[-2], "step 15 comes after step 15", id="out-of-order"),
        pytest.param(REAL + REAL, f"line {len(LINES) + 1} starts another record", id="two-records"),
        pytest.param(None, "No such file", id="missing"),
        pytest.param(os.mkdir, "not a regular file", id="folder"),
        pytest.param(os.mkfifo, "not a regular file", id="pipe"),
    ],
)
def test_what_is_no_record_gets_one_line_that_says_why(content, cause, tmp_path, capsys):
    path = tmp_path / "run.jsonl"
    if content is not None:
        content(path) if callable(content) else path.write_bytes(content)
    assert main(["view", str(path), "--address", "127.0.0.1:0"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"bucketline view: {path}: ")
    assert cause in line


def test_odd_numbers_in_a_record_break_no_route(view, tmp_path):
    header, plan, *_ = records.lines(buckets=2)
    huge = 2**64 - 1
    times = {"interval_us": huge, "backward_us": huge, "exposed_us": huge, "overflowed": False}
    times |= {"wait_before_us": huge, "idle_us": huge, "next_gaps": [{"parameter": "", "us": huge}] * 9}
    rows = [[huge, 0, huge, 0, huge, huge, 99, huge, None, -3e38, 3e38], [0, huge, 0, huge, 0, 0, None, None, None]]
    ranks = [{"rank": rank, **times, "buckets": rows * count} for rank, count in [(huge, 2), (0, 1), (0, 0)]]
    steps = [{"step": step, "plan_version": 0, "ranks": ranks[: step % 4]} for step in [*range(40), huge]]
    steps = [{"step": {**step, "ended_unix_us": huge}} for step in steps]
    client = view("\n".join(map(json.dumps, [header, plan, *steps])).encode())
    for route in ("steps", "history", "summary", "trace", "updates", "norms"):
        assert client.get(f"models/0/{route}")
    assert "bucketline_gradient_norm" in client.metrics()
    assert main(["report", str(next(tmp_path.iterdir())), "--html", str(tmp_path / "odd.html")]) == 0


def test_every_step_of_a_record_longer_than_its_index_can_be_reached(view):
    client = view({"ranks": 1, "buckets": 1, "steps": 66_000, "swap_at": 101, "skipped": {50}})
    for step in (0, 1, 32_767, 65_535, 65_536, 65_999):
        assert numbers(client, f"steps?step={step}") == [step]
        for route, last in [("steps", 1), ("steps", 4), ("history", 301)]:
            expected = list(range(max(0, step + 1 - last), step + 1))
            assert numbers(client, f"{route}?until={step}&last={last}") == expected
    assert client.call("GET", "models/0/steps?step=66000")[0] == 404
    before, after = (client.get(f"models/0/summary?plan_version={version}") for version in (0, 1))
    assert [(summary["steps"], summary["skipped_steps"]) for summary in (before, after)] == [(101, 1), (200, 0)]
    assert after["communication_us"]["p90"] < before["communication_us"]["p10"]


def test_a_large_job_gets_small_answers(view):
    client = view({"ranks": 64, "buckets": 500, "steps": 12, "late_rank": 41, "slow_bucket": 7})
    summary = client.get("models/0/summary")
    assert (len(summary["ranks"]), len(summary["buckets"])) == (64, 500)
    assert [(finding["rank"], finding["bucket"]) for finding in summary["findings"]] == [(None, 7), (41, None)]
    assert len(json.dumps([summary, client.get("models/0/steps?step=5&rank=41")])) < 300_000


def test_a_record_that_is_replaced_under_the_viewer_is_an_error(view, tmp_path):
    client = view(REAL)
    next(tmp_path.iterdir()).write_text("something else\n" * 3000)
    for route in ("steps", "summary"):
        status, refusal = client.call("GET", f"models/0/{route}")
        assert (status, "has changed since it was opened" in refusal["error"]) == (500, True)


def test_a_forked_worker_keeps_no_connection_open_that_the_server_has_closed(view):
    address = urllib.parse.urlsplit(view(REAL).address)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(b"HEAD / HTTP/1.1\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        worker = multiprocessing.get_context("fork").Process(target=signal.pause)
        worker.start()
        try:
            # The server gives up on half a request as it does on an idle connection, but at once.
            connection.sendall(b"GET /")
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(4096) == b""
        finally:
            worker.kill()
            worker.join()


def test_a_token_that_is_not_text_is_refused_and_not_replaced_by_a_random_one(view, monkeypatch):
    monkeypatch.setitem(os.environb, b"BUCKETLINE_TOKEN", b"caf\xe9")
    with pytest.raises(RuntimeError, match="use printable ASCII"):
        view(REAL)


def test_a_policy_can_be_checked_against_a_record(tmp_path, capsys):
    path = tmp_path / "run.jsonl"
    path.write_bytes(codecs.BOM_UTF8 + REAL[:-30])
    assert main(["policy", "check", "size-cap", "--model", str(path), "--json"]) == 0
    buckets = json.loads(capsys.readouterr().out)["plan"]["buckets"]
    found = {bucket["layout"]: (sorted(bucket["parameters"]), bucket["bytes"]) for bucket in buckets}
    assert found == {"sparse": (["0.weight"], 4 * 50 * 16), "dense": (["1.bias", "1.weight"], 4 * 17 * 16)}

    frozen = b'{"name":"frozen","shape":[4],"dtype":"float32","layout":"dense"},'
    path.write_bytes(REAL.replace(b'"parameters":[', b'"parameters":[' + frozen, 1))
    assert main(["policy", "check", "size-cap", "--model", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["plan"]["buckets"] == buckets

    path.write_bytes(REAL.replace(b'"version":1,"model"', b'"version":2,"model"'))
    assert main(["policy", "check", "size-cap", "--model", str(path)]) == 1
    assert "upgrade bucketline" in capsys.readouterr().err
