"""`bucketline policy push` and `list`, against a scripted server."""

import http.server
import json
import socket
import threading

import pytest

from bucketline._authoring.client import Job
from bucketline._cli.main import main

TOKEN = "s3cret token."
FRAGMENT = "#token=s3cret%20token%2E"
SHA = "ab" * 32
POLICIES = ("GET", "/api/v1/policies")
UPLOAD = ("PUT", "/api/v1/policies/mine")
PROPOSE = ("PUT", "/api/v1/models/0/policy")
SWAPS = ("GET", "/api/v1/models/0/swaps")
FAULT = {"step": 8, "rank": 2, "policy": "mine", "error": "it ran out of fuel"}


def policy(name="mine", world="bucketing", builtin=False):
    schema = {"properties": {"count": {}}}
    return {"name": name, "sha256": SHA, "bytes": 2048, "world": world, "builtin": builtin, "config_schema": schema}


def swap(state, number=1, step=None, fault=None):
    return {"id": number, "state": state, "step": step, "fault": fault}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        route = (self.command, self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((route, body))
        script = self.server.answers.get(route, [(404, {"error": "there is no such route"})])
        status, answer = script.pop(0) if len(script) > 1 else script[0]
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, answer = 401, {"error": "wrong token"}
        text = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def job(monkeypatch, tmp_path):
    """Each route gives its answers in turn, and then repeats the last."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.answers = {
            POLICIES: [(200, [policy("size-cap", builtin=True)])],
            UPLOAD: [(200, policy())],
            PROPOSE: [(202, swap("pending"))],
            SWAPS: [(200, [swap("pending")]), (200, [swap("applied", 0, step=0), swap("applied", step=7)])],
        }
        server.address = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("BUCKETLINE_DASHBOARD", server.address)
        monkeypatch.setenv("BUCKETLINE_TOKEN", TOKEN)
        monkeypatch.chdir(tmp_path)
        (tmp_path / "mine.wasm").write_bytes(b"\0asm")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def run(capsys):
    def run(*arguments, fails=False):
        status = main(["policy", *arguments])
        out, err = capsys.readouterr()
        assert "s3cret" not in out + err
        assert (status, err.count("\n")) == ((1, 1) if fails else (0, 0)), err
        return err if fails else out

    return run


@pytest.mark.parametrize(
    ("world", "role"), [("bucketing", "bucketing"), ("reduction", "reduction"), ("custom-reduction", "reduction")]
)
def test_a_file_is_uploaded_and_activated_by_its_world(job, run, world, role):
    job.answers[UPLOAD] = [(200, policy(world=world))]
    out = run(
        "push", "mine.wasm", "--config", '{"a": 1, "b": 1}', "--set", "b=[2]", "--set", "c=5 MB", "--set", "d=NaN"
    )
    bodies = dict(job.requests)
    assert bodies[UPLOAD] == b"\0asm"
    config = {"a": 1, "b": [2], "c": "5 MB", "d": "NaN"}
    assert json.loads(bodies[PROPOSE]) == {role: {"name": "mine", "sha256": SHA, "config": config}}
    assert f"mine is the {role} policy of model 0 from step 7" in out


def test_a_name_is_activated_without_an_upload(job, run):
    job.answers["PUT", "/api/v1/models/2/policy"] = job.answers[PROPOSE]
    run("push", "size-cap", "--model", "2", "--wait", "0")
    assert [route for route, _ in job.requests] == [POLICIES, ("PUT", "/api/v1/models/2/policy")]


def test_an_upload_alone_keeps_its_name_within_the_route(job, run):
    route = ("PUT", "/api/v1/policies/..%2Fa%20b%3F")
    job.answers[route] = job.answers[UPLOAD]
    run("push", "mine.wasm", "--no-activate", "--name", "../a b?")
    assert [route for route, _ in job.requests] == [POLICIES, route]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([swap("failed", fault=FAULT)], "failed, and the job goes on as before: step 8, rank 2: it ran out of fuel"),
        ([swap("applied", step=7), swap("applied", 2, 9, FAULT)], "held from step 7, but was taken out: step 8"),
        (
            [swap("applied", step=7), {**swap("applied", 2, 9, FAULT), "reduction": {"name": "mine"}}],
            "failed, and stays",
        ),
        ([swap("pending")], "still pending after 0.1 s"),
    ],
)
def test_a_swap_that_does_not_hold_fails(job, run, history, expected):
    job.answers[SWAPS] = [(200, history)]
    assert expected in run("push", "mine.wasm", "--wait", "0.1", fails=True)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((400, {"error": "it is a core \x1b[2Jmodule"}), r"it is a core \x1b[2Jmodule"),
        ((502, b"<html>"), "status 502 and is not JSON"),
        ((500, []), "status 500"),
        ((200, {"name": "mine"}), "lacks the expected fields"),
    ],
)
def test_a_refused_upload_is_not_activated(job, run, answer, expected):
    job.answers[UPLOAD] = [answer]
    assert expected in run("push", "mine.wasm", fails=True)
    assert PROPOSE not in dict(job.requests)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["other"], "no policy 'other'; name a .wasm file, or one of size-cap"),
        (["sizecap"], "no policy 'sizecap' (did you mean 'size-cap'?)"),
        (["other.wasm"], "there is no file other.wasm"),
        (["size-cap", "--no-activate"], "are for an upload"),
        (["mine.wasm", "--no-activate", "--set", "a=1"], "belongs to an activation"),
        (["mine.wasm", "--set", "a"], "KEY=VALUE"),
        (["mine.wasm", "--config", "[]"], "JSON object"),
        (["mine.wasm", "--config", '{"a": 1e999}'], "not JSON"),
    ],
)
def test_bad_arguments_change_nothing(job, run, arguments, expected):
    assert expected in run("push", *arguments, fails=True)
    assert set(dict(job.requests)) <= {POLICIES}


def test_a_file_over_the_limit_is_not_sent(job, run):
    with open("mine.wasm", "wb") as file:
        file.truncate((64 << 20) + 1)
    assert "limit of 64 MiB" in run("push", "mine.wasm", fails=True)
    assert not job.requests


def test_the_list_has_a_row_for_each_policy(job, run):
    job.answers[POLICIES] = [(200, [policy("size-cap", builtin=True), policy() | {"config_schema": True}])]
    assert [line.split() for line in run("list").splitlines()[1:]] == [
        ["size-cap", "bucketing", "built-in", "2.0", "KiB", SHA[:12], "count"],
        ["mine", "bucketing", "uploaded", "2.0", "KiB", SHA[:12]],
    ]


def test_the_printed_address_gives_the_token(job, run, monkeypatch):
    monkeypatch.setenv("BUCKETLINE_TOKEN", "s3cret, but stale")
    assert "refused the token" in run("list", fails=True)
    assert "size-cap" in run("list", "--url", f"http://{job.address}/{FRAGMENT}")
    monkeypatch.setenv("BUCKETLINE_TOKEN", "s3cret\nHost: x")
    assert "printable ASCII" in run("list", fails=True)
    monkeypatch.delenv("BUCKETLINE_TOKEN")
    assert "token is needed" in run("list", fails=True)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_not_followed(job, run, status):
    job.answers[POLICIES] = [(status, {})]
    assert "redirects" in run("list", fails=True)
    assert len(job.requests) == 1


@pytest.fixture
def deaf_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_the_loopback_is_reached_without_a_proxy(job, run, monkeypatch, deaf_address):
    monkeypatch.setenv("http_proxy", f"http://{deaf_address}")
    monkeypatch.setenv("no_proxy", "")
    assert "size-cap" in run("list")


def test_a_job_that_is_gone_is_named(run, deaf_address):
    error = run("list", "--url", f"http://{deaf_address}/{FRAGMENT}", fails=True)
    assert f"no answer from http://{deaf_address} (Connection refused)" in error


@pytest.mark.parametrize("form", ["ftp://{}/", "http://me:s3cret@{}/", "{}x", "http://[{}/", ""])
def test_a_malformed_address_is_not_echoed(job, run, form):
    assert "must look like" in run("list", "--url", form.format(job.address) + FRAGMENT, fails=True)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", "http://127.0.0.1:7070"),
        ("true", "http://127.0.0.1:7070"),
        ("0.0.0.0:81", "http://127.0.0.1:81"),
        ("[::]:81", "http://[::1]:81"),
        ("https://localhost/job/7/#token=t", "https://localhost/job/7"),
    ],
)
def test_the_environment_gives_the_address(monkeypatch, setting, expected):
    monkeypatch.setenv("BUCKETLINE_DASHBOARD", setting)
    monkeypatch.setenv("BUCKETLINE_TOKEN", TOKEN)
    assert Job(None).url == expected
