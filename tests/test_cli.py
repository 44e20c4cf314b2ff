"""The command line, up to where a command starts its work."""

import subprocess
import sys

import pytest

import bucketline
from bucketline._cli import main


def exit_status(*arguments):
    with pytest.raises(SystemExit) as exited:
        main(arguments)
    return exited.value.code


def test_the_package_runs_as_a_module_and_tells_its_version():
    done = subprocess.run([sys.executable, "-m", "bucketline", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"bucketline {bucketline.__version__}\n"


@pytest.mark.parametrize("command", [[], ["demo"]])
def test_help_has_examples(command, capsys):
    assert exit_status(*command, "--help") == 0
    assert "examples:\n  bucketline demo" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("dmeo", "invalid choice: 'dmeo'"),
        ("demo --colour", "unrecognized arguments: --colour"),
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
