"""`bucketline demo`: reading text, whole runs, and the ways in which a run ends early."""

import codecs
import contextlib
import gzip
import os
import re
import signal
import subprocess
import sys
import time
import unicodedata
from pathlib import Path

import pytest
import torch

from bucketline._cli.main import main
from bucketline._demo import text
from bucketline._demo.train import check_replicas
from bucketline._support.command import UserError
from ranks import PATIENCE_S, TEST_GUESTS, on_ranks

PROSE = "Le café est fermé.\nThe naïve cat sat on the mat.\n" * 20


def saved(folder, data):
    path = folder / "my text.txt"
    path.write_bytes(data)
    return path


# Text


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PROSE.encode(), id="utf-8"),
        pytest.param(PROSE.encode("utf-8-sig"), id="utf-8-bom"),
        pytest.param(PROSE.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(unicodedata.normalize("NFD", PROSE).encode(), id="decomposed"),
        pytest.param(PROSE.encode("utf-16"), id="utf-16"),
        pytest.param(codecs.BOM_UTF16_BE + PROSE.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(PROSE.encode("utf-16-le"), id="utf-16-without-bom"),
        pytest.param(PROSE.encode("utf-32"), id="utf-32"),
    ],
)
def test_the_way_a_text_was_saved_changes_no_word(data, tmp_path):
    # "the" is the commonest; the rest are numbered as they come.
    assert text.read(saved(tmp_path, data)).words == [1, 2, 3, 4, 0, 5, 6, 7, 8, 0, 9] * 20


@pytest.mark.parametrize(
    ("sentence", "words"),
    [
        ("Hello, WORLD -- hy\u00adphen\u00a042", ["hello", "world", "hyphen", "42"]),
        ("Привет, мир", ["привет", "мир"]),
        ("नमस्ते दुनिया।", ["नमस्ते", "दुनिया"]),
        ("안녕 세상", ["안녕", "세상"]),
        ("我爱Python。", ["我", "爱", "python"]),
        ("猫がスキ", ["猫", "が", "ス", "キ"]),
        ("แมว", ["แ", "ม", "ว"]),
    ],
)
def test_words_in_other_scripts(sentence, words):
    assert text.split_words(sentence) == words


def test_a_large_file_is_cut_even_inside_a_character(tmp_path):
    line = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n"
    lines = (text.MAX_MIB << 20) // len(line.encode())
    data = (" " + line * (lines + 1)).encode()
    with pytest.raises(UnicodeDecodeError):
        data[: text.MAX_MIB << 20].decode()
    corpus = text.read(saved(tmp_path, data))
    assert corpus.vocabulary_size == 10 and abs(len(corpus.words) - 10 * lines) < 10
    assert corpus.description.startswith("the first 8 MiB of")


def test_rare_words_share_one_number(tmp_path):
    corpus = text.read(saved(tmp_path, " ".join(map(str, range(4010))).encode()))
    assert corpus.words == [*range(4000), *[4000] * 10]
    assert corpus.vocabulary_size == 4001
    assert "4,000 commonest" in corpus.description


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b"", "needs 100 words or more, and it has 0", id="empty"),
        pytest.param(b"far too short", "and it has 3", id="short"),
        pytest.param(b"la " * 200, "repeats one word", id="one-word"),
        pytest.param(gzip.compress(PROSE.encode()), "binary data", id="gzip"),
        pytest.param(bytes(4096), "and it has 0", id="zeros"),
        pytest.param(PROSE.encode("cp1252"), "not in UTF-8, UTF-16 or UTF-32", id="cp1252"),
    ],
)
def test_an_unusable_text_gets_one_line(data, cause, tmp_path, capsys):
    path = tmp_path / "missing.txt" if data is None else saved(tmp_path, data)
    assert main(["demo", "--text", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert path.name in line


# Runs


# As the installed command, which does not import from the current folder.
COMMAND = "import sys; del sys.path[0]; from bucketline._cli.main import main; sys.exit(main())"


@contextlib.contextmanager
def started(*arguments):
    """The demo in a process group of its own, as a shell would start it."""
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND, "demo", *map(str, arguments)],
        env={**os.environ, "BUCKETLINE_DASHBOARD": "127.0.0.1:0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as demo:
        try:
            yield demo
        finally:
            demo.kill()


def finished(*arguments):
    with started(*arguments) as demo:
        output, errors = demo.communicate(timeout=PATIENCE_S)
    return demo.returncode, output, errors


def figure(output, name):
    return float(re.search(rf"^{name}: ([\d.]+)", output, re.MULTILINE)[1])


def test_a_run_learns_and_repeats_itself_under_another_bucketing():
    status, output, errors = finished("--ranks", 3, "--steps", 20)
    assert (status, errors) == (0, "")
    assert len(re.findall(r"http://127\.0\.0\.1:\d+/#token=", output)) == 1
    assert "step 20/20" in output
    assert figure(output, "Final loss") < figure(output, "First loss") - 0.5
    assert figure(output, "Plan") >= 5
    assert "bit-identical on the 3 ranks" in output

    status, again, errors = finished("--ranks", 3, "--steps", 20, "--bucketing", TEST_GUESTS / "one-each.wasm")
    assert (status, errors) == (0, "")
    assert "Plan: 15 buckets, 1 sparse; policies one-each and mean" in again
    assert figure(again, "Final loss") == figure(output, "Final loss")


def test_one_rank_takes_one_step_on_a_given_text_and_records_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("statistics.py").write_text("raise SystemExit('a file of the user was imported')")
    given, record = saved(tmp_path, PROSE.encode("utf-16")), tmp_path / "run.jsonl"
    status, output, errors = finished("--ranks", 1, "--steps", 1, "--text", given, "--record", record)
    assert (status, errors) == (0, "")
    assert f"bucketline record: {record}\n" in output
    assert [line.split('"')[1] for line in record.read_text().splitlines()[-2:]] == ["step", "end"]
    assert "Rows touched: 10 of the embedding's 10 " in output


@on_ranks()
def test_the_check_of_the_replicas_sees_one_bit(me):
    module = torch.nn.Linear(3, 3)
    module.bias.data.zero_()
    check_replicas(module)
    if me.rank == 2:
        module.bias.data[1] = -0.0
    with pytest.raises(UserError, match=r"ranks \[2\] differ"):
        check_replicas(module)


@pytest.mark.parametrize(
    ("option", "policy", "cause"),
    [
        ("--bucketing", "size-cup", "`size-cup`"),
        ("--reduction", "quantize:bits=99", "`bits`"),
        # Only rank 0 reads a file.
        ("--reduction", "absent.wasm", "absent.wasm"),
    ],
)
def test_a_bad_policy_gets_one_line(option, policy, cause):
    status, _, errors = finished("--ranks", 1, option, policy)
    (line,) = errors.splitlines()
    assert status == 1
    assert cause in line


# Stopping


def ranks_of(demo):
    """Their process ids, once they are training."""
    assert any(line.startswith("step") for line in demo.stdout), demo.stderr.read()
    ids = [int(pid) for pid in Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()]
    assert len(ids) == 2
    return ids


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_stops_every_rank(number):
    with started("--steps", 100_000) as demo:
        ranks = ranks_of(demo)
        os.killpg(demo.pid, number)
        assert demo.wait(PATIENCE_S) == 128 + number
        assert not any(map(is_running, ranks))
        assert demo.stderr.read() == "bucketline demo: stopped\n"


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path, monkeypatch):
    # The launcher gets no chance to remove its folder.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with started("--steps", 100_000) as demo:
        ranks = ranks_of(demo)
        demo.kill()
        deadline = time.monotonic() + PATIENCE_S
        while any(map(is_running, ranks)):
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_a_killed_rank_is_named_in_one_line():
    with started("--steps", 100_000) as demo:
        os.kill(ranks_of(demo)[1], signal.SIGKILL)
        assert demo.wait(PATIENCE_S) == 1
        (line,) = demo.stderr.read().splitlines()
        assert "rank 1" in line
