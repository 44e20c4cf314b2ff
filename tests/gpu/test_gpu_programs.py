"""Reduction programs on a device, against the plain reference and against the CPU."""

import json
import math
from pathlib import Path

import torch

from bucketline import Policy
from card import SEVERAL, assert_same_on_all_cards, cases_on_cards, claim, needs_the_stand_in
from given import assert_near, assert_same_bits, dense, exact_mean, reduced, rows, wrap
from known_gradients import program
from ranks import TEST_GUESTS

SHAPES = [(7,), (0,), (70, 90), (4100,)]


def assert_bits_of_the_cpu(me, policy, shapes=SHAPES, dtype=torch.float32, steps=2, gradients=dense):
    on_device, on_cpu = (wrap(shapes, dtype, on_cpu=flag, reduction=policy) for flag in (False, True))
    for step in range(steps):
        own = gradients(me.rank, step, shapes, dtype)
        assert_same_bits(reduced(on_device, own), reduced(on_cpu, own))
    assert on_device.plan().reduction == on_cpu.plan().reduction != "mean"


@cases_on_cards(3)
class TestReference:
    def test_random_programs_give_the_references_results(me):
        """host/runtime/tests/runtime/programs_for_devices.rs writes the file."""
        lines = Path(__file__).with_name("random_programs.jsonl").read_text().splitlines()
        assert len(lines) > 30
        for number, case in enumerate(map(json.loads, lines)):
            places = torch.arange(case["len"])
            wrapped = wrap(
                [(case["len"],)], reduction=Policy(TEST_GUESTS / "program.wasm", operations=case["operations"])
            )
            for step, checksum in enumerate(case["checksums"]):
                (result,) = reduced(wrapped, [(places + 7919 * me.rank + 104_729 * step) ** 2 % 65_521 / 16_384 - 2])
                assert ((result + 0).view(torch.int32).long() % 2**32 @ (places + 1)).item() == checksum, (number, step)


@cases_on_cards(SEVERAL)
class TestPrograms:
    def test_the_built_in_programs_have_the_bits_of_the_cpu(me):
        for policy in [
            "quantize",
            Policy("quantize", bits=3),
            Policy("low-rank", rank=4),
            Policy("low-rank", rank=2, bits=6),
            Policy("top-k", fraction=0.25),
            TEST_GUESTS / "majority-sign.wasm",
        ]:
            assert_bits_of_the_cpu(me, policy)

    def test_every_float_type_has_the_bits_of_the_cpu(me):
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            assert_bits_of_the_cpu(me, Policy("quantize", bits=5), [(9,), (1100,)], dtype, steps=1)

    def test_noise_and_stochastic_rounding_in_long_blocks_have_the_bits_of_the_cpu(me):
        for bits in (1, 4):
            policy = program(
                ("gradient", [], [1]),
                ("noise", [], [1, 9001]),
                ("add", [0, 1]),
                ("quantize", [2], [bits, 1088, 1]),
                ("all-mean", [3]),
                ("unpack", [4]),
                ("max", [5]),
                ("sum", [5]),
                ("divide", [5, 6]),
                ("subtract", [7, 8]),
                ("result", [9]),
            )
            assert_bits_of_the_cpu(me, policy, [(9001,)], steps=1)

    def test_of_equal_magnitudes_the_earlier_ones_are_selected(me):
        def few_levels(*arguments):
            return [each.round() for each in dense(*arguments)]

        assert_bits_of_the_cpu(me, Policy("top-k", fraction=0.3), [(5000,)], gradients=few_levels)

    def test_columns_that_add_nothing_are_replaced_as_on_the_cpu(me):
        def zeros_first(rank, step, *arguments):
            return [each * step for each in dense(rank, step, *arguments)]

        assert_bits_of_the_cpu(me, Policy("low-rank", rank=9), [(40, 50)], gradients=zeros_first)

    def test_an_overflow_bypasses_the_program_and_leaves_its_state(me):
        disturbed, calm = (wrap(SHAPES, reduction=Policy("quantize", bits=2)) for _ in range(2))
        for step in range(2):
            overflowing = dense(me.rank, 9, SHAPES)
            overflowing[2][0, 0] = math.inf if me.rank == 1 else 0
            assert not reduced(disturbed, overflowing)[2].isfinite().all()
            own = dense(me.rank, step, SHAPES)
            assert_same_bits(reduced(disturbed, own), reduced(calm, own))

    def test_a_program_that_makes_nan_is_taken_out(me):
        policy = program(("gradient", [], [1]), ("all-mean", [0]), ("sqrt", [1]), ("result", [2]))
        wrapped = wrap([(50,)], reduction=policy)
        expected = exact_mean([dense(rank, 0, [(50,)]) for rank in range(me.size)])
        assert_near(reduced(wrapped, dense(me.rank, 0, [(50,)])), expected, 1e-6)
        assert wrapped.plan().reduction == "mean"

    def test_state_on_the_device_is_saved_loaded_and_delivered(me):
        shapes, policy = [(40, 50)], Policy("low-rank", rank=2)
        first, second = (wrap(shapes, reduction=policy) for _ in range(2))
        (total,) = reduced(first, dense(me.rank, 0, shapes))
        second.load_policy_state_dict(first.policy_state_dict())
        (result,), resumed = (reduced(each, dense(me.rank, 1, shapes)) for each in (first, second))
        assert_same_bits([result], resumed)
        first.set_policy(reduction="mean")
        total = total + result + reduced(first, dense(me.rank, 2, shapes))[0]
        expected = sum(exact_mean([dense(rank, step, shapes) for rank in range(me.size)])[0] for step in range(3))
        assert_near([total], [expected], 1e-5)

    def test_sparse_values_travel_cast_or_quantised_as_on_the_cpu(me):
        shape = (300, 21)
        for policy in (Policy("half", sparse=True), Policy("quantize", bits=5, sparse=True)):
            on_device, on_cpu = (wrap([shape], on_cpu=flag, reduction=policy) for flag in (False, True))
            for step in range(3):
                own = [rows(me.rank, step, shape, 40 * me.rank)]
                results = reduced(on_device, own)
                assert_same_bits(results, reduced(on_cpu, own))
                assert_same_on_all_cards(results)
            (exact,) = exact_mean([[rows(rank, step, shape, 40 * rank)] for rank in range(me.size)])
            assert 1e-4 < (results[0].to_dense() - exact).norm() / exact.norm() < 0.1


@needs_the_stand_in
@cases_on_cards(3)
class TestBudget:
    def test_the_parameters_of_a_bucket_share_its_exchanges(me):
        def calls(count):
            shapes = [(3 * 1024,)] * count
            wrapped = wrap(shapes, reduction="quantize", bucket_cap_mb=100)
            reduced(wrapped, dense(me.rank, 0, shapes))
            before = claim(me).count("nccl calls")
            reduced(wrapped, dense(me.rank, 1, shapes))
            return claim(me).count("nccl calls") - before

        # A send and a receive for each rank, a gather, and the confirmation.
        assert calls(1) == calls(4) == 2 * me.size + 2
