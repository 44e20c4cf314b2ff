"""A device's collective sees the results of those before it, whether or not they have been waited for."""

from card import DEVICE, cases_on_cards
from chains import CHAINS


@cases_on_cards()
class TestOrder:
    def test_a_tensor_goes_through_several_collectives(me):
        for chain in CHAINS:
            chain(me, DEVICE)
