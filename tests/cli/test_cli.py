"""The command line, up to where a command starts its work."""

import re
import shlex
import subprocess
import sys

import pytest

import bucketline
from bucketline._cli.main import _parser, main


def exit_status(*arguments):
    with pytest.raises(SystemExit) as exited:
        main(arguments)
    return exited.value.code


def test_the_package_runs_as_a_module_and_tells_its_version():
    done = subprocess.run([sys.executable, "-m", "bucketline", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"bucketline {bucketline.__version__}\n"


POLICY_COMMANDS = [f"policy {name}" for name in ("new", "build", "check", "try", "push", "list", "sdk-path")]


@pytest.mark.parametrize("command", ["", "run", "demo", "bench", "doctor", "view", "policy", *POLICY_COMMANDS])
def test_help_has_examples_that_parse(command, capsys):
    assert exit_status(*command.split(), "--help") == 0
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        # A remark or a redirection may follow.
        words = shlex.split(re.split(r" {3}| > | --help", example.strip())[0])
        assert words[: 1 + len(command.split())] == ["bucketline", *command.split()]
        assert _parser().parse_args(words[1:]).run


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("dmeo", "invalid choice: 'dmeo' (did you mean 'demo'?)"),
        ("policy chek", "(did you mean 'check'?)"),
        ("policy new mine --lang Rust", "(did you mean 'rust'?)"),
        ("bench --device metal", "invalid choice: 'metal'; choose from cpu, cuda"),
        ("bench --seconds nan", "--seconds: expected a number of seconds, 0 or more, not 'nan'"),
        ("demo --colour", "unrecognized arguments: --colour"),
        ("demo --rank 3", "unrecognized arguments: --rank 3"),
        ("demo --text", "--text: expected one argument"),
        ("demo --ranks 0", "--ranks: expected a whole number from 1 to 64, not '0'"),
        ("demo --ranks 65", "--ranks: expected a whole number from 1 to 64, not '65'"),
        ("demo --ranks two", "--ranks: expected a whole number from 1 to 64, not 'two'"),
        ("demo --steps -1", "--steps: expected a whole number from 1"),
        ("demo --steps 1.5", "--steps: expected a whole number from 1"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, cause, capsys):
    assert exit_status(*arguments.split()) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert cause in line
    assert output.out == ""
