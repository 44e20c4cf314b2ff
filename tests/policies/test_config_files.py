"""A policy's config, as people save and type it."""

import json

import pytest

from bucketline._cli.main import main

CONFIG = '{\n  "cap_mb": "5 MiB",\n  "first_cap_mb": 2\n}\n'


def check(capsys, *arguments):
    status = main(["policy", "check", "size-cap", "--json", *arguments])
    output = capsys.readouterr()
    return json.loads(output.out)["plan"] if status == 0 else output.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_way_a_config_was_saved_changes_no_bucket(encoding, tmp_path, capsys):
    path = tmp_path / "моя config.json"
    path.write_text(CONFIG, encoding, newline="\r\n")
    plan = check(capsys, "--config", str(path))
    assert plan["buckets"] == check(capsys, "--set", "cap_mb=5", "--set", "first_cap_mb=2")["buckets"]
    assert plan["buckets"] != check(capsys)["buckets"]


def test_a_size_may_have_a_unit(capsys):
    plain, *others = (check(capsys, "--set", f"cap_mb={size}")["buckets"] for size in ("7", "7MB", "7 MiB", "7168kib"))
    assert others == [plain] * 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(None, "is neither a file nor a JSON object", id="missing"),
        pytest.param(b"", "is not JSON", id="empty"),
        pytest.param(b'{\n"cap_mb": 5,\n}', "line ", id="trailing-comma"),
        pytest.param('{"caf\u00e9": 1}'.encode("cp1252"), "is not JSON in UTF-8, UTF-16 or UTF-32", id="cp1252"),
        pytest.param(b"[5]", "must be a JSON object", id="list"),
        pytest.param(b" " * (2**20 + 1), "limit of 1 MiB", id="long"),
        pytest.param(b'{"cap_bm": 5}', "did you mean `cap_mb`?", id="misspelt"),
    ],
)
def test_an_unusable_config_gets_one_line(data, cause, tmp_path, capsys):
    path = tmp_path / "config.json"
    if data is not None:
        path.write_bytes(data)
    (line,) = check(capsys, "--config", str(path)).splitlines()
    assert cause in line


def test_a_misspelt_sample_gets_the_nearest_name(capsys):
    assert "(did you mean 'transformer'?)" in check(capsys, "--model", "transfromer")
