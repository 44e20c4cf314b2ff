"""Custom guests on a device's gradients."""

import math

from bucketline import Policy
from card import SEVERAL, cases_on_cards
from given import assert_near, assert_same_bits, dense, exact_mean, reduced, wrap
from ranks import CUSTOM_TOP_K, TEST_GUESTS


@cases_on_cards(SEVERAL)
class TestGuests:
    def test_custom_reductions_have_the_bits_of_the_cpu(me):
        for policy in ["median", Policy(CUSTOM_TOP_K, fraction=0.25)]:
            on_device, on_cpu = (wrap(on_cpu=flag, reduction=policy, bucket_cap_mb=0.01) for flag in (False, True))
            for step in range(3):
                assert_same_bits(reduced(on_device, dense(me.rank, step)), reduced(on_cpu, dense(me.rank, step)))

    def test_an_overflow_bypasses_the_guest_and_leaves_its_state(me):
        top_k = Policy(CUSTOM_TOP_K, fraction=0.25)
        disturbed, calm = (wrap(reduction=top_k, bucket_cap_mb=1e-6) for _ in range(2))
        for step in range(3):
            overflowing = dense(me.rank, 9)
            overflowing[3][0, 0] = math.inf if me.rank == 1 else 0
            assert not reduced(disturbed, overflowing)[3].isfinite().all()
            assert_same_bits(reduced(disturbed, dense(me.rank, step)), reduced(calm, dense(me.rank, step)))

    def test_a_step_in_which_the_guest_fails_is_redone_as_a_mean(me):
        wrapped = wrap(reduction=Policy(str(TEST_GUESTS / "rogue.wasm"), behaviour="trap", rank=1, step=2))
        for step in range(3):
            results = reduced(wrapped, dense(me.rank, step))
        assert wrapped.plan().reduction != "rogue"
        assert_near(results, exact_mean([dense(rank, 2) for rank in range(me.size)]), 1e-6)
