"""Connects autograd to the native reducer. It stands where PyTorch's wrapper keeps its own reducer."""

import atexit
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import _backend, _cuda, _loss_scale, _native, _profiler
from ._backward import BackwardWatch, output_nodes, will_reach
from ._carrier import choose_carrier
from ._comm_hook import CommHook
from ._declared import Declared, memory_orders
from ._forecast import Forecast, Forecaster
from ._gradient_hooks import GradientHooks
from ._layouts import raise_if_buffers_differ
from ._meeting import Meeting
from ._plan import Plan, parse_plan
from ._policy import Policy
from ._settings import Settings


def _meet(group: dist.ProcessGroup) -> Meeting:
    """A wrapper has a channel of its own, so it needs only the store and the timeout of `group`."""
    known = dist.distributed_c10d._world.pg_map.get(group)
    timeout = dist.distributed_c10d.default_pg_timeout
    if isinstance(group, _backend.ProcessGroup):
        timeout = group.timeout
    elif group._device_types:
        options = getattr(group._get_backend(group._device_types[0]), "options", None)
        timeout = getattr(options, "_timeout", timeout)
    if torch.device("cpu") in group._device_types:
        # A store cannot tell that a rank has died, but the group can.
        options = dist.BarrierOptions()
        options.device, options.asyncOp = torch.device("cpu"), False
        if (work := group.barrier(opts=options)) is not None:
            work.wait()
    # The very store that our own group formed in, by which the new channel asks that group who is alive.
    store = known[1] if known and not isinstance(group, _backend.ProcessGroup) else group.get_group_store()
    return Meeting(store, group.rank(), group.size(), timeout.total_seconds(), choose_carrier(group))


_REDUCERS: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


@atexit.register
def _close_communicators() -> None:
    for reducer in list(_REDUCERS):
        if reducer.devices and reducer._native is not None:
            reducer._native.shut_down()
    _native.close_spare_communicators()


def note_skipped(parameters: Iterable[torch.Tensor]) -> None:
    """Tells the reducers of `parameters` that the optimizer did not take their last step."""
    skipped = set(parameters)
    for reducer in _REDUCERS:
        if reducer._native is not None and not skipped.isdisjoint(reducer._parameters):
            reducer._native.note_skipped()


class Reducer:
    """A backward is synchronised if it is the first since a synchronised forward, or runs through one's outputs."""

    def __init__(
        self, group: dist.ProcessGroup, declared: Sequence[Declared], settings: Settings, may_sync: Callable[[], bool]
    ) -> None:
        self._group = group
        self._declared = declared
        self._settings = settings
        self._may_sync = may_sync
        self._native: _native.Reducer | None = None
        self._parameters = [each.tensor for each in declared]
        self.devices: list[_cuda.Device] = [*dict.fromkeys(each.device for each in declared if each.device)]
        self._hooks = GradientHooks(self._parameters)
        self._watch = BackwardWatch(self)
        self._forecaster = Forecaster(self._parameters, settings) if self.devices else None
        self._comm_hook: CommHook | None = None
        self._post_backward_futures: list[torch.futures.Future[Any]] = []
        self._outputs_are_watched = False
        self._is_manual = False
        self._awaits_finalizing = False
        self._has_stepped = False
        self.finished_steps = 0
        self.after_step: Callable[[_native.Reducer], None] = lambda _: None
        self._is_shadowing = False
        self._is_armed = False
        self._is_off = False
        this = weakref.proxy(self)
        self._hooks.set(lambda index: lambda _: this._arrived_unconnected(index))
        weakref.finalize(self, self._hooks.remove)
        for other in self._others():
            # A forward of an earlier wrapper whose backward never came must not claim this one's.
            if other._is_armed and self._shares_parameters_with(other):
                other._arm(False)
        _REDUCERS.add(self)

    @property
    def native(self) -> _native.Reducer:
        """Connects on first use, which all ranks must reach. So one rank alone can copy or unpickle a wrapper."""
        if self._native is None:
            this = weakref.proxy(self)
            native = _native.Reducer(
                _meet(self._group), self._declared, self.devices, self._settings, lambda: this._enter()
            )
            native.check_same("parameters", memory_orders(self._declared))
            native.set_armed(self._is_armed)
            self._hooks.set(lambda index: native.hook(index, self._parameters[index].grad is not None))
            weakref.finalize(self, native.shut_down)
            self._native = native
        return self._native

    def plan(self) -> Plan:
        return parse_plan(self.native.plan_json())

    def _arrived_unconnected(self, index: int) -> None:
        if self._is_armed:
            self.native.hook(index, True)(self._parameters[index])

    def _arm(self, armed: bool) -> None:
        self._is_armed = armed and not self._is_off
        if self._native is not None:
            self._native.set_armed(self._is_armed)

    def _others(self) -> list["Reducer"]:
        return [other for other in _REDUCERS if other is not self]

    def _shares_parameters_with(self, other: "Reducer") -> bool:
        return not set(map(id, self._parameters)).isdisjoint(map(id, other._parameters))

    # Forward

    def before_forward(self) -> None:
        if self._awaits_finalizing and torch.is_grad_enabled():
            raise RuntimeError("call finalize_backward() before the next forward")
        self._watch.fail_if_cut_short()
        self._hooks.keep_attached()
        if self._forecaster:
            self._forecaster.forward_began()

    def prepare_for_backward(self, outputs: object) -> None:
        if self._forecaster:
            self._forecaster.forward_ended()
        # A rank whose loss reaches no parameter must still take part, which only a hook on the outputs can tell.
        nodes = output_nodes(outputs)
        for node in nodes:
            node.register_prehook(self._output_reached)
        self._outputs_are_watched = bool(nodes)
        self._arm(True)
        self._hooks.keep_last()

    def skip_next_backward(self) -> None:
        """After a forward under `no_sync`. An earlier forward whose backward never came must not sync this one."""
        if self._outputs_are_watched and not self._watch.is_running:
            self._arm(False)

    # Backward

    def _output_reached(self, _: Any) -> None:
        if self._is_off or not (self._is_armed or self._may_sync()):
            return
        # This is false under `autograd.grad`, which accumulates nothing and which other ranks need not be running, but
        # also under `backward(inputs=)`. There, only a gradient's arrival begins the step.
        if torch.autograd._is_checkpoint_valid():
            self._enter()
        elif not self._is_armed:
            torch.autograd.Variable._execution_engine.queue_callback(self._disarm_unless_running)
        if not self._is_armed:
            self._arm(True)

    def _disarm_unless_running(self) -> None:
        self._arm(self._watch.is_running)

    def _enter(self) -> None:
        begins = not self._watch.is_running
        self._watch.enter()
        # If this backward raises on one rank, each of its models must drop the step, even one not yet reached.
        for other in self._others() if begins else ():
            if other._is_armed and other._native and not other._watch.is_running and will_reach(other._parameters):
                other._watch.enter()

    def backward_began(self) -> None:
        if self._awaits_finalizing:
            raise RuntimeError("call finalize_backward() before the next backward")
        for other in self._others():
            in_place = self._settings.in_place or other._settings.in_place
            if in_place and other._watch.is_running and self._shares_parameters_with(other):
                raise RuntimeError(
                    "two wrapped models in this backward share a parameter, which one would read while the other "
                    "reduces it in place; turn gradient_as_bucket_view off, or wrap them as one model"
                )
        self._is_shadowing = False
        try:
            self._begin(True, self._forecaster.of_running_backward(self._gives_way()) if self._forecaster else None)
        except dist.DistBackendError as error:
            if self._native is not None:
                raise_if_buffers_differ(self._native, error)
            raise

    def _gives_way(self) -> bool:
        """Of the models in one backward, only the one whose step ends first launches buckets on a device in it."""
        earlier = (other for other in self._others() if other._watch.number < self._watch.number)
        return any(other._is_armed and not set(other.devices).isdisjoint(self.devices) for other in earlier)

    def backward_ended(self) -> None:
        self._arm(False)
        if self._is_manual:
            self._awaits_finalizing = True
        else:
            self._finish(joined=False)

    def backward_failed(self) -> None:
        self._arm(False)
        self.native.abandon()

    def shadow_step(self, counts: bool) -> None:
        """The step of a rank that has run out of input. Its own gradients stay as they are."""
        if self._settings.in_place and not self._is_shadowing:
            for parameter in self._parameters:
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        self._is_shadowing = True
        self._begin(counts, self._forecaster.of_joined_rank() if self._forecaster else None)
        self._finish(joined=True)

    def _begin(self, counts: bool, forecast: Forecast | None) -> None:
        is_shared = any(self._shares_parameters_with(other) for other in self._others() if not other._is_off)
        loss_scale = _loss_scale.of_step(self, self._parameters)
        self.native.begin(counts, self._comm_hook is not None, loss_scale, is_shared, forecast)

    def _finish(self, joined: bool) -> None:
        with _profiler.event("reduce", self._settings.model_name):
            self.native.finish(joined, functools.partial(self._comm_hook.reduce, joined) if self._comm_hook else None)
        self._has_stepped = True
        self.finished_steps += 1
        self.after_step(self.native)
        while self._post_backward_futures:
            self._post_backward_futures.pop().wait()

    def set_policy(self, bucketing: Policy | None, reduction: Policy | None) -> Settings:
        """Returns the settings as they are afterwards."""
        if self._comm_hook is not None:
            raise RuntimeError("this model has a communication hook, which freezes its plan")
        self.native.set_policy(bucketing, reduction)
        before = self._settings
        self._settings = dataclasses.replace(
            before, bucketing=bucketing or before.bucketing, reduction=reduction or before.reduction
        )
        return self._settings

    def register_comm_hook(self, state: object, hook: Callable[[Any, Any], Any]) -> None:
        if self._comm_hook is not None:
            raise RuntimeError("register_comm_hook or register_builtin_comm_hook can only be called once")
        if self._settings.reduction_was_chosen or (self._native and self.plan().reduction != "mean"):
            raise RuntimeError("a communication hook does the reducing itself, so it cannot go with reduction=")
        self._comm_hook = CommHook(hook, state, self._declared)
        if self._native is not None:
            self._native.freeze_plan()

    # What PyTorch's wrapper, and trainers built on it, call on a reducer

    def _rebuild_buckets(self) -> bool:
        """Plans change by themselves. The answer tells the wrapper that the buckets now follow the arrival order."""
        return self._has_stepped

    def _install_post_backward_futures(self, futures: Iterable[torch.futures.Future[Any]]) -> None:
        self._post_backward_futures.extend(futures)

    def _set_manual_finalization_required(self, required: bool) -> None:
        self._check_reducer_finalized()
        self._is_manual = required

    def _should_finalize_after_backward(self) -> bool:
        """Until backward ends, a gradient may always arrive again."""
        return True

    def _finalize_backward_manual(self) -> None:
        if not self._awaits_finalizing:
            raise RuntimeError(
                "finalize_backward() must follow a synchronised backward, with require_manual_backward_finalization set"
            )
        self._awaits_finalizing = False
        self._finish(joined=False)

    def _check_reducer_finalized(self) -> None:
        if self._awaits_finalizing or self._watch.is_running:
            raise RuntimeError("the gradients of the last backward have not been reduced yet")

    def _remove_autograd_hooks(self) -> None:
        self._arm(False)
        self._is_off = True

    def _set_sparse_metadata(self, _: Any) -> None:
        raise NotImplementedError("bucketline finds the touched rows itself, and takes no sparse metadata")

    def _needs_no_action(self, *_: Any) -> None:
        """Every step settles who has joined and which parameters were used, and every step is timed."""

    prepare_for_forward = _set_forward_pass_work_handle = _push_all_rebuilt_params = _needs_no_action
    _set_static_graph = _delay_all_reduce = _set_ddp_runtime_logging_sample_rate = _needs_no_action
