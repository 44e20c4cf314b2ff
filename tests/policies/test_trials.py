"""`policy check` on seeded gradients, and `policy try`."""

import json
import re
import subprocess
import sys

import pytest

from bucketline._cli.main import main
from ranks import TEST_GUESTS

MODEL = [
    {"name": name, "shape": shape, "dtype": "float32", "layout": "dense"}
    for name, shape in [("bias", [9]), ("weight", [200, 300]), ("too large", [5000, 5000])]
]


@pytest.fixture
def check(tmp_path, capsys):
    (model := tmp_path / "model.json").write_text(json.dumps(MODEL))

    def run(*arguments, status=0):
        assert main(["policy", "check", *map(str, arguments), "--model", str(model)]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def test_bytes_and_errors_follow_the_compression(check):
    def trial(*arguments):
        return json.loads(check(*arguments, "--json"))["trial"]

    exact, eight, four, sparse = trial("mean"), trial("quantize"), trial("quantize", "--set", "bits=4"), trial("top-k")
    assert (exact["parameters"], exact["last_step_error"], exact["summed_error"]) == (2, 0, 0)
    assert 0.002 < eight["last_step_error"] < 0.02 < four["last_step_error"] < 0.3
    assert 1 / 8 < four["bytes_sent"] / four["bytes_sent_under_mean"] < 1 / 6
    assert sparse["summed_error"] < sparse["last_step_error"]
    assert trial("size-cap") is None
    assert re.search(r"programs, else mean.*a rank sends.*relative error", check("quantize"), re.DOTALL)


@pytest.mark.parametrize(
    ("name", "number", "words"),
    [
        ("multiply", 0, "weight is all zeros"),
        ("multiply", -1, "weight points against the true mean"),
        ("divide", 0, "into NaN or infinity"),
    ],
)
def test_a_valid_program_that_cannot_train_fails(check, name, number, words):
    operations = [
        {"name": "gradient", "numbers": [1]},
        {"name": "all-mean", "inputs": [0]},
        {"name": "constant", "numbers": [number]},
        {"name": name, "inputs": [1, 2]},
        {"name": "result", "inputs": [3]},
    ]
    assert words in check(TEST_GUESTS / "program.wasm", "--set", f"operations={json.dumps(operations)}", status=1)


def test_a_recipe_that_overflows_fails(check):
    settings = ["--set", "wire=float16", "--set", "predivide=1e-8"]
    assert "into NaN or infinity" in check(TEST_GUESTS / "recipe.wasm", *settings, "--json", status=1)


def test_a_policy_is_tried_beside_the_mean():
    command = [sys.executable, "-m", "bucketline", "policy", "try", "quantize", "--set", "bits=6", "--steps", "20"]
    output = subprocess.check_output(command, text=True)
    loss, sent, _ = (tuple(map(float, row)) for row in re.findall(r" (\d[\d.]*) +(\d[\d.]*)  [+-]", output))
    assert loss[1] != loss[0]
    assert loss[1] == pytest.approx(loss[0], rel=0.02)
    assert sent[1] < 0.6 * sent[0]
