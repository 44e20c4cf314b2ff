"""The Python SDK's programs, which need no sandbox."""

from pathlib import Path

import pytest

from python_sdk import import_sdk

sdk = import_sdk()
EVERY_OPERATION = Path(__file__).parents[2] / "guest-policies" / "sdk" / "tests" / "every-operation.txt"


def recorded(write, shape=(6, 20), **facts):
    class Given(sdk.Reduction):
        def program(self, parameter, step):
            return write(step)

    return sdk.record_program(Given(), shape, **facts)


def test_each_call_records_what_it_does_in_the_rust_sdk():
    def write(step):
        gradient = step.gradient
        peaks = abs(1 - -gradient / 2).max(64).sqrt().spread(64, like=gradient)
        basis = step.shared_state("basis", shape=(20, 2), start="noise")
        left = step.mean(peaks @ basis).orthogonalize().T.reshape(12, 1)
        kept = step.state("kept", shape=(12, 3))
        kept.store(left.maximum(step.noise((1, 3))).minimum(step.ranks()))
        gathered = step.gather(step.residual().top_k(4, 32))
        votes = step.sum(gradient.sign().quantize(3, 64, stochastic=True)).unpack()
        scale = votes.sum(50).max() + gathered.part(1).cast("float16").unpack().sum()
        step.report("scale", scale)
        return gathered.fold("min") * scale

    assert str(recorded(write)) == EVERY_OPERATION.read_text()


@pytest.mark.parametrize(
    ("shape", "element_type", "expected"),
    [
        ((), "float32", (1, 1)),
        ((7,), "bfloat16", (1, 7)),
        ((8, 3, 5, 5), "float32", (8, 75)),
        ((4, 3), "complex64", (4, 6)),
        ((0, 4), "float32", None),
    ],
)
def test_a_gradient_is_a_matrix_whose_rows_are_its_first_dimension(shape, element_type, expected):
    program = recorded(lambda step: step.gradient, shape, element_type=element_type)
    assert (program and program.operations[0].shape) == expected


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda step: step.gradient or None, "cannot branch"),
        (lambda step: step.gradient + step.gradient.cast("float16"), "not a Packed; unpack it first"),
        (lambda step: step.mean(step.gradient.cast("float16")), "`result` takes a Value, not a Packed"),
        (lambda step: step.gather(step.gradient), "takes a packed value"),
        (lambda step: step.shared_state("a", (1, 1), start="ones"), "not 'ones'"),
        (lambda step: step.gradient + sdk.Step((6, 20)).gradient, "another parameter's program"),
    ],
)
def test_a_slip_is_explained(write, words):
    with pytest.raises((TypeError, ValueError), match=words):
        recorded(write)


def test_a_policy_without_programs_or_recipes_is_told_so():
    with pytest.raises(ValueError, match="must define `program` or `recipes`"):
        sdk.record_program(sdk.Reduction(), (4,))
