"""Connects autograd to the native reducer. It stands where PyTorch's wrapper keeps its own reducer."""

import atexit
import dataclasses
import functools
import json
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _native
from .._backend.groups import count_unseen_collectives, rendezvous_of
from .._policy import Policy
from .._support import cuda
from .backward import BackwardWatch, in_backward, output_nodes, will_reach
from .comm_hook import CommHook
from .declared import Declared, memory_orders
from .gradient_hooks import GradientHooks
from .plan import Plan, parse_plan
from .settings import Settings
from .start import Rivals
from .steps import Steps
from .unreduced import Tracker

_LONGEST_CAUSE = 2000
_REDUCERS: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()


@atexit.register
def _close_communicators() -> None:
    for reducer in list(_REDUCERS.values()):
        if reducer.devices and reducer._native is not None:
            reducer._native.shut_down()
    _native.close_spare_communicators()


def uncaught_exception() -> str | None:
    """As the process exits, the exception that ends it."""
    error = getattr(sys, "last_value", None)
    # At a prompt, the session went on after the exception.
    if error is None or hasattr(sys, "ps1"):
        return None
    return "Rank 0 raised " + f"{type(error).__name__}: {error}".encode(errors="replace").decode()[:_LONGEST_CAUSE]


@atexit.register
def _note_uncaught_exception() -> None:
    """Runs before the models are shut down, so that their records do not read like those of a finished job."""
    cause = uncaught_exception()
    for reducer in list(_REDUCERS.values()):
        if cause is not None and reducer._native is not None:
            reducer._native.note_failure(cause)


@functools.cache
def _sample_after_optimizers() -> None:
    def sample(*_: Any) -> None:
        for reducer in _REDUCERS.values():
            if reducer._checks_replicas and reducer._native is not None:
                reducer._native.sample_weights(True)

    register_optimizer_step_post_hook(sample)


def note_skipped(parameters: Iterable[torch.Tensor]) -> None:
    """Tells the reducers of `parameters` that the optimizer did not take their last step."""
    skipped = set(parameters)
    for reducer in _REDUCERS.values():
        if reducer._native is not None and not skipped.isdisjoint(reducer._parameters):
            reducer._native.note_skipped()
            reducer.steps.optimizer_steps.note_end()


class Reducer:
    """Tells the native side what autograd does. That decides which backward passes are steps."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        declared: Sequence[Declared],
        settings: Settings,
        may_sync: Callable[[], bool],
        tracker: Tracker,
    ) -> None:
        self._group = group
        self._declared = declared
        self._settings = settings
        self._may_sync = may_sync
        self._tracker = tracker
        self.steps = Steps(declared, settings, tracker)
        self._native: _native.Reducer | None = None
        self._parameters = [each.tensor for each in declared]
        self.devices: list[cuda.Device] = [*dict.fromkeys(each.device for each in declared if each.device)]
        self._hooks = GradientHooks(self._parameters)
        self._watch = BackwardWatch(self)
        ordinals = [device.ordinal for device in self.devices]
        self._arming = _native.Arming({*map(id, self._parameters)}, ordinals, settings.in_place)
        self._checks_replicas = settings.check_replicas and group.size() > 1
        # Whether the module was in training mode in the forward whose backward has not come yet, if there is one.
        self.pending_forward: bool | None = None
        self._is_in_local_backward = False
        self._unseen_collectives = 0
        if self._checks_replicas:
            _sample_after_optimizers()
        this = weakref.proxy(self)
        self._hooks.set(lambda index: lambda _: this._arrived_unconnected(index))
        weakref.finalize(self, self._hooks.remove)
        weakref.finalize(self, self.steps.totals.remove_hooks)
        _REDUCERS[self._arming.id] = self

    @property
    def native(self) -> _native.Reducer:
        """Connects on first use, which all ranks must reach. So one rank alone can copy or unpickle a wrapper."""
        if self._native is None:
            this, rendezvous = weakref.proxy(self), rendezvous_of(self._group)
            native = _native.Reducer(
                rendezvous, self._arming, self._declared, self.devices, self._settings, lambda: this._enter()
            )
            native.check_same("parameters", memory_orders(self._declared))
            native.check_same("arguments", [("on_nonfinite", self._settings.on_nonfinite)])
            # Rank 0 names the wrapper, and it alone knows whether policies can be swapped over HTTP.
            may_have_policy = parse_plan(native.plan_json()).reduction != "mean" or native.dashboard_url is not None
            name, self.steps.may_have_policy = json.loads(
                native.gather("set-up", json.dumps([uuid.uuid4().hex, may_have_policy]))[0]
            )
            self._tracker.connect(self._group, name, rendezvous.timeout_s)
            self._hooks.set(lambda index: native.hook(index, self._parameters[index].grad is not None))
            weakref.finalize(self, native.shut_down)
            self._native = native
        return self._native

    def plan(self) -> Plan:
        return parse_plan(self.native.plan_json())

    def _arrived_unconnected(self, index: int) -> None:
        if self._arming.is_armed():
            self.native.hook(index, True)(self._parameters[index])

    # Forward

    def before_forward(self, is_training: bool) -> None:
        if torch.is_grad_enabled():
            self._arming.check_forward()
        self._watch.fail_if_cut_short()
        self._hooks.keep_attached()
        if torch.is_grad_enabled() and not in_backward():
            self.pending_forward, self._is_in_local_backward = is_training, False
            self._begin_batch(is_counted=self._may_sync())
        self.steps.forward_began()

    def _begin_batch(self, is_counted: bool) -> None:
        if self._native is not None:
            self.steps.abandon_join()
            self._native.begin_forward(is_counted)
            if self._checks_replicas:
                self._native.sample_weights(False)

    def prepare_for_backward(self, outputs: object) -> None:
        self.steps.forward_ended()
        # A rank whose loss reaches no parameter must still take part, which only a hook on the outputs can tell.
        nodes = output_nodes(outputs)
        for node in nodes:
            node.register_prehook(functools.partial(self._output_reached, self.steps.finished))
        self._arming.synchronised_forward_ended(bool(nodes))
        self._hooks.keep_last()

    def expect_no_gradients(self, outputs: object) -> None:
        """After a synchronised forward of a frozen model, which the ranks need not differentiate equally often."""
        self.steps.forward_ended()
        for node in output_nodes(outputs):
            node.register_prehook(self._local_backward_began)
        # The loss may yet use a parameter that is unfrozen by then.
        self._arming.synchronised_forward_ended(True)

    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self._parameters)

    def disarm_when_dropped(self, wrapper: object) -> None:
        """An output that is kept keeps the reducer, which must not take the bare module's backward for a step."""
        weakref.finalize(wrapper, self._arming.local_forward_ended)

    def skip_next_backward(self, outputs: object) -> None:
        """After a forward under `no_sync`."""
        self._tracker.local_forward_ended()
        for node in output_nodes(outputs):
            node.register_prehook(self._local_backward_began)
        self._arming.local_forward_ended()

    # Backward

    def _local_backward_began(self, _: Any) -> None:
        self.steps.look_for_cleared_gradients()
        # This is false under `autograd.grad`, which leaves `.grad` alone.
        self._is_in_local_backward = torch.autograd._is_checkpoint_valid()
        torch.autograd.Variable._execution_engine.queue_callback(self._local_backward_ended)

    def _local_backward_ended(self) -> None:
        self.pending_forward, self._is_in_local_backward = None, False

    def _output_reached(self, steps_before: int, _: Any) -> None:
        self.steps.look_for_cleared_gradients()
        # This is false under `autograd.grad`, and under `backward(inputs=)`.
        accumulates = torch.autograd._is_checkpoint_valid()
        if not accumulates:
            self._tracker.autograd_grad_ran()
        # As in PyTorch, a forward's first backward is synchronised even under `no_sync`.
        may_sync = self._may_sync() or steps_before == self.steps.finished
        outcome = self._arming.output_reached(may_sync, accumulates)
        if outcome == "begin":
            self._enter()
        elif outcome == "armed":
            torch.autograd.Variable._execution_engine.queue_callback(self._arming.disarm)

    def _enter(self) -> None:
        begins = not self._watch.is_running
        self._watch.enter()
        # If this backward raises on one rank, each of its models must drop the step, even one not yet reached.
        for other in map(_REDUCERS.get, self._arming.others_armed() if begins else ()):
            if other is not None and other._native and will_reach(other._parameters):
                other._watch.enter()

    def backward_began(self) -> None:
        rivals = Rivals(*self._arming.check_backward())
        if (count := count_unseen_collectives(self._group) - self._unseen_collectives) > 0:
            self.native.note_unseen_collectives(count)
        if self._checks_replicas:
            # This counts only if no forward has done it, as under a reentrant checkpoint.
            self.native.sample_weights(False)
        self.steps.begin_backward(self.native, rivals)
        self._arming.backward_began()

    def backward_ended(self) -> None:
        if self._arming.backward_ended():
            self._finish()

    def backward_failed(self) -> None:
        self._arming.backward_failed()
        self.native.abandon()

    def offer_to_skip(self) -> None:
        """Comes first in skipping a batch, whose backward may have raised."""
        if in_backward():
            raise RuntimeError("skip_batch() goes in place of backward, and cannot be called during it")
        self._watch.fail_if_cut_short()
        self._arming.check_reduced()
        self.native.offer_to_skip()
        if self._is_in_local_backward and not self.is_frozen():
            self.steps.note_partial_gradients()
            if self._may_sync():
                # The exception has left `no_sync`, so the call stands for the batch that ends the accumulation.
                self.pending_forward = None
        self._is_in_local_backward = False

    def skip_step(self) -> None:
        """The step of a rank that drops its batch. It receives the other ranks' mean."""
        self._begin_batch(is_counted=False)
        self._arming.disarm()
        self.steps.skip(self.native)

    def _finish(self) -> None:
        self.pending_forward, self._is_in_local_backward = None, False
        self.steps.finish(self.native)
        self._unseen_collectives = count_unseen_collectives(self._group)

    def set_policy(self, bucketing: Policy | None, reduction: Policy | None) -> Settings:
        """Returns the settings as they are afterwards."""
        if self.steps.comm_hook is not None:
            raise RuntimeError("this model has a communication hook, which freezes its plan")
        self.native.set_policy(bucketing, reduction)
        before = self._settings
        self._settings = dataclasses.replace(
            before, bucketing=bucketing or before.bucketing, reduction=reduction or before.reduction
        )
        self.steps.may_have_policy |= self.plan().reduction != "mean"
        self.steps.follow_sums(self.native)
        return self._settings

    def register_comm_hook(self, state: object, hook: Callable[[Any, Any], Any]) -> None:
        if self.steps.comm_hook is not None:
            raise RuntimeError("register_comm_hook or register_builtin_comm_hook can only be called once")
        if self._settings.reduction_was_chosen or (self._native and self.plan().reduction != "mean"):
            raise RuntimeError("a communication hook does the reducing itself, so it cannot go with reduction=")
        self.steps.comm_hook = CommHook(hook, state, self._declared)
        self._checks_replicas &= self.steps.comm_hook.keeps_replicas_equal
        if self._native is not None:
            self._native.freeze_plan()

    # What PyTorch's wrapper, and trainers built on it, call on a reducer

    def _rebuild_buckets(self) -> bool:
        """Plans change by themselves. The answer tells the wrapper that the buckets now follow the arrival order."""
        return self.steps.finished > 0

    def _install_post_backward_futures(self, futures: Iterable[torch.futures.Future[Any]]) -> None:
        self.steps.futures.extend(futures)

    def _set_manual_finalization_required(self, required: bool) -> None:
        self._arming.set_finalized_by_hand(required)

    def _should_finalize_after_backward(self) -> bool:
        """Until backward ends, a gradient may always arrive again."""
        return True

    def _finalize_backward_manual(self) -> None:
        self._arming.finalize()
        self._finish()

    def _check_reducer_finalized(self) -> None:
        self._arming.check_reduced()

    def _remove_autograd_hooks(self) -> None:
        self._arming.retire()
        self._checks_replicas = False
        self._tracker.retire()

    def _set_sparse_metadata(self, _: Any) -> None:
        raise NotImplementedError("bucketline finds the touched rows itself, and takes no sparse metadata")

    def _needs_no_action(self, *_: Any) -> None:
        """Every step settles who has joined and which parameters were used, and every step is timed."""

    prepare_for_forward = _set_forward_pass_work_handle = _push_all_rebuilt_params = _needs_no_action
    _set_static_graph = _delay_all_reduce = _set_ddp_runtime_logging_sample_rate = _needs_no_action
