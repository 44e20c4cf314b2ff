"""Knows which of a wrapper's gradients may not have been reduced, and why."""

import enum
import gc
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .. import _native
from .._support.instances import find_scalers
from .backward import will_return
from .comparison import Comparisons, Difference, Outcome
from .declared import Declared
from .fingerprint import fingerprint, is_all_zero

# How long a rank waits for the others to compare. Before any training they are often far apart, and it is unlikely
# that one means to go on alone.
_WAIT_S = 2.0
_FIRST_WAIT_S = 20.0
# Asking autograd about a parameter takes 10 µs, and a gradient penalty would pay that in every step.
_MOST_PARAMETERS_ASKED = 8


class Cause(enum.Enum):
    DROPPED = (
        "The DistributedDataParallel wrapper was dropped before its first step. Keep the wrapper, and call it in place "
        "of its module."
    )
    BYPASSED = (
        "They come from a backward whose forward did not go through the wrapper, as when `.module` or one of its "
        "methods is called. Call the wrapper itself."
    )
    NO_SYNC = (
        "The last backward before this step followed a forward under no_sync(). Run the last micro-batch, with its "
        "forward, outside no_sync()."
    )
    ASSIGNED = (
        "No synchronised backward gave them, as when the result of torch.autograd.grad is put into `.grad`. Call "
        "backward() on a loss from the wrapper's forward, or all-reduce the gradients yourself."
    )
    UNFINISHED = (
        "Their backward raised, or has not been finalized. Call optimizer.step() only after a backward that has ended "
        "well, and clear the gradients after one that has not."
    )


TRACKERS: list["Tracker"] = []
"""In the order of wrapping."""


class Tracker:
    """It outlives a wrapper that is dropped before it has trained. Parameters are named by their `id`."""

    def __init__(self, wrapper: nn.Module, declared: Sequence[Declared], is_enabled: bool) -> None:
        self._wrapper: weakref.ref[Any] = weakref.ref(wrapper, _calls(self._wrapper_dropped))
        self._declared = declared
        self._positions = {id(each.tensor): position for position, each in enumerate(declared)}
        self.parameters = frozenset(self._positions)
        self.is_enabled = is_enabled
        self._comparisons: Comparisons | None = None
        self._first_wait_s = _FIRST_WAIT_S
        self._has_trained = False
        self._has_sought_scaler = False
        # The parameters that a step has reduced and no optimizer has updated since.
        self._fresh: frozenset[int] = frozenset()
        # What has happened since the last step.
        self._cause: Cause | None = None
        self._saw_autograd_grad = False
        # Parameters whose gradient `autograd.grad` has returned since the last update, and how a step left `.grad`.
        self._returned: list[Tensor] = []
        self._stamps: list[tuple[int, int]] = []
        for other in TRACKERS.copy():
            if other._wrapper() is None and not other.parameters.isdisjoint(self.parameters):
                other.retire()
        TRACKERS.append(self)
        # A weak reference to a parameter would make `swap_tensors` refuse it, so the module's life stands for theirs.
        self._module = weakref.ref(wrapper.module, _calls(self.retire))

    def connect(self, group: dist.ProcessGroup, name: str, timeout_s: float) -> None:
        """`name` is the same on all ranks."""
        if self.is_enabled and group.size() > 1:
            self._comparisons = Comparisons(group, name)
            self._first_wait_s = min(_FIRST_WAIT_S, timeout_s / 2)

    def retire(self) -> None:
        if self in TRACKERS:
            TRACKERS.remove(self)

    def _wrapper_dropped(self) -> None:
        if self._has_trained or self._comparisons is None:
            self.retire()

    # What the reducer reports

    def local_forward_ended(self) -> None:
        self._cause = Cause.NO_SYNC

    def autograd_grad_ran(self) -> None:
        self._saw_autograd_grad = True
        if self._comparisons and not self._returned:
            trainable = [each.tensor for each in self._declared if each.tensor.requires_grad]
            self._returned = [*filter(will_return, trainable[:: 1 + len(trainable) // _MOST_PARAMETERS_ASKED])]

    def step_began(self) -> None:
        self._cause = Cause.UNFINISHED

    def step_finished(self) -> None:
        self._fresh, self._cause, self._saw_autograd_grad, self._has_trained = self.parameters, None, False, True
        self._stamps = _stamp(self._returned)
        if self._comparisons:
            self._comparisons.step_finished()

    # What an optimizer's step asks

    def share_of(self, parameters: frozenset[int]) -> frozenset[int]:
        """Those that are this wrapper's. If that is all of its own, the calls below tell so by identity, at no cost."""
        return self.parameters if parameters >= self.parameters else parameters & self.parameters

    def is_in_join_of(self, group: dist.ProcessGroup) -> bool:
        """Whether some ranks of `group` may have run out of input while the others train on."""
        wrapper = self._wrapper()
        if wrapper is None or not wrapper._is_in_join or wrapper.process_group is not group:
            return False
        return bool(wrapper._join_config.enable and not wrapper._join_config.throw_on_early_termination)

    def has_joined(self) -> bool:
        wrapper = self._wrapper()
        return wrapper is not None and wrapper._is_in_join and wrapper.reducer.steps.has_joined

    def refuse_scaled_step_after_joining(self) -> None:
        """A sharded optimizer steps on a rank that has joined, also in the steps that the others' scalers skip."""
        if self.has_joined() and not self._has_sought_scaler:
            if find_scalers():
                raise RuntimeError(
                    "an optimizer is stepping on a rank that has run out of input, on gradients that a GradScaler has "
                    "not unscaled; give all ranks as many batches, with skip_batch() for those that a rank lacks"
                )
            self._has_sought_scaler = True

    def maybe_unreduced(self, parameters: frozenset[int]) -> frozenset[int]:
        """Those of `parameters`, which must be this wrapper's, whose gradients may be this rank's own."""
        if self._comparisons is None or self.has_joined():
            return frozenset()
        set_by_hand = {id(each) for each in self._unplanned() if each.grad is not None}
        return self._not_from_a_step(parameters) | (parameters & set_by_hand)

    def _not_from_a_step(self, parameters: frozenset[int]) -> frozenset[int]:
        if self._saw_autograd_grad or _stamp(self._returned) != self._stamps:
            return parameters
        stale = frozenset() if self._fresh is self.parameters else parameters - self._fresh
        return stale | (parameters & self._local())

    def note_updated(self, parameters: frozenset[int]) -> None:
        self._fresh = frozenset() if parameters is self.parameters else self._fresh - parameters
        if not self._fresh or parameters.issuperset(map(id, self._returned)):
            self._returned, self._stamps = [], []

    def compare_gradients(self, gradients: Mapping[int, Tensor | None]) -> str | None:
        """Returns what is wrong with them, if anything."""
        assert self._comparisons is not None
        cause = self._find_cause(gradients)
        follows_a_step = not self._not_from_a_step(frozenset(gradients))
        if follows_a_step:
            # The others are as the step left them, and a communication hook may mean those to differ.
            gradients = {id(each): gradients[id(each)] for each in self._unplanned() if id(each) in gradients}
        if (outcome := self._comparisons.catch_up()) is None:
            own = self._fingerprint(gradients)
            if cause in (Cause.ASSIGNED, Cause.DROPPED) and not follows_a_step and is_all_zero(own):
                # Checkpointing code makes such a step to create an optimizer's state, perhaps on one rank.
                return None
            outcome = self._compare(own)
        if outcome.is_alone and cause is Cause.NO_SYNC and self._fresh.issuperset(gradients):
            # The other ranks are applying the step's result, to which this one alone has added.
            return _message("this rank has added to the reduced gradients, and no other has", cause)
        return self._explain(outcome.difference, cause)

    def compare_updates(self, updates: Mapping[int, Tensor], of_gradients: str | None) -> str | None:
        """Returns what is wrong with a step. Only equal changes of all ranks' weights clear an error `of_gradients`."""
        outcome = self._compare(self._fingerprint(updates))
        if outcome.all_agree:
            return None
        return of_gradients or self._explain(outcome.difference, self._find_cause(updates))

    def _compare(self, own: bytes) -> Outcome:
        assert self._comparisons is not None
        outcome = self._comparisons.compare(own, _WAIT_S if self._has_trained else self._first_wait_s)
        self._has_trained |= outcome.all_agree
        return outcome

    def _fingerprint(self, tensors: Mapping[int, Tensor | None]) -> bytes:
        return fingerprint({self._positions[parameter]: tensor for parameter, tensor in tensors.items()})

    def _ask(self, question: Callable[[_native.Reducer], list[int]]) -> list[Tensor]:
        wrapper = self._wrapper()
        native = None if wrapper is None else wrapper.reducer._native
        try:
            return [self._declared[position].tensor for position in question(native)] if native else []
        except RuntimeError:
            # The reducer is busy: a communication hook is stepping an optimizer on what it has reduced.
            return []

    def _local(self) -> set[int]:
        """The parameters that backward has given a gradient since the last step."""
        return {*map(id, self._ask(_native.Reducer.unreduced))}

    def _unplanned(self) -> list[Tensor]:
        """The parameters that no step has given a gradient. The check of the replicas leaves them out."""
        return self._ask(_native.Reducer.unplanned)

    def _find_cause(self, parameters: Collection[int]) -> Cause:
        if self._wrapper() is None:
            return Cause.DROPPED
        if self._local().isdisjoint(parameters) and (self._saw_autograd_grad or self._cause is None):
            return Cause.ASSIGNED
        return self._cause or Cause.BYPASSED

    def _explain(self, difference: Difference | None, cause: Cause) -> str | None:
        if difference is None:
            return None
        if cause is not Cause.NO_SYNC:
            # A wrapper that the user has dropped after training may still lie in a reference cycle.
            gc.collect()
        if self not in TRACKERS:
            return None
        name, (one, other) = self._declared[difference.key].name, difference.ranks
        return _message(f"the gradient of {name} differs between rank {one} and rank {other}", cause)


def _stamp(parameters: Sequence[Tensor]) -> list[tuple[int, int]]:
    """It changes when a gradient is replaced or written to."""
    return [(id(each.grad), 0 if each.grad is None else each.grad._version) for each in parameters]


def _calls(method: Callable[[], None]) -> Callable[[object], object]:
    """A callback for a weak reference, which does not keep the method's object alive."""
    weak = weakref.WeakMethod(method)
    return lambda _: (alive := weak()) and alive()


def _message(finding: str, cause: Cause) -> str:
    return (
        f"optimizer.step() was called on gradients that were not reduced: {finding}. {cause.value} If the ranks are "
        f"meant to differ, wrap the model with check_replicas=False."
    )
