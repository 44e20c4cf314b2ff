"""The wrapper: PyTorch's own, with its reducer replaced."""

# The base class has few annotations.
# mypy: allow-untyped-calls, allow-untyped-decorators

import dataclasses
import functools
import json
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import distributed as stock

from .._policy import PolicyLike, as_policy
from .._support import models, scalars
from . import allocator, policy_state, step_guard
from .backward import in_backward
from .declared import ReplacementCheck, declare, shared_parameters
from .logger import Logger
from .max_norm import Lookups, tables_with_max_norm
from .nonfinite import Action
from .plan import Plan
from .reducer import Reducer
from .settings import settle
from .state import StateSync
from .supported import check_supported, refuse, stock_arguments
from .unreduced import Tracker


class DistributedDataParallel(stock.DistributedDataParallel):
    """`torch.nn.parallel.DistributedDataParallel` on bucketline's reducer. It takes all of that class's arguments.

    Args:
        bucketing: the policy that groups parameters into buckets: a built-in's name, the path of a `.wasm`
            component, or a `Policy` with a config. The default is "auto", which tunes the buckets by timing the job.
            `bucket_cap_mb` selects "size-cap", PyTorch's rule, as do deterministic algorithms and, on CUDA,
            `gradient_as_bucket_view`.
        reduction: the policy that combines a bucket over the ranks, given likewise. The default is the lossless "mean".
        dashboard: True, or "host:port", to serve live timings from rank 0.
        record: a file in which rank 0 records the run, for `bucketline view`. If it exists it is left alone, and the
            record gets a numbered name beside it.
        check_replicas: False if the ranks' weights differ on purpose. By default, ranks whose weights have come to
            differ raise, and so does an optimizer's step on gradients that were not reduced.
            BUCKETLINE_CHECK_REPLICAS=0 changes the default.
        on_nonfinite: what follows when a gradient is infinite or NaN and no loss scaler handles that. "report" logs its
            step, rank and parameter. "skip" also leaves no gradient on any rank, and "raise" then raises on all.

    The first four default to BUCKETLINE_BUCKETING, BUCKETLINE_REDUCTION, BUCKETLINE_DASHBOARD and BUCKETLINE_RECORD.
    """

    reducer: Reducer  # type: ignore[assignment]
    _join_hook: "weakref.ref[object] | None" = None
    _divide_by_initial_world_size: bool

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        bucketing: PolicyLike | None = None,
        reduction: PolicyLike | None = None,
        dashboard: bool | str | None = None,
        record: str | os.PathLike[str] | None = None,
        check_replicas: bool | None = None,
        on_nonfinite: Action = "report",
        **kwargs: Any,
    ) -> None:
        arguments = stock_arguments(module, *args, **kwargs)
        check_supported(arguments)
        self._settings = settle(arguments, bucketing, reduction, dashboard, record, check_replicas, on_nonfinite)
        # PyTorch would reduce these apart from its reducer, and never wait for the result.
        self._delayed = [parameter for _, parameter in arguments.pop("delay_all_reduce_named_params", None) or ()]
        arguments.pop("param_to_hook_all_reduce", None)
        super().__init__(**{**arguments, "init_sync": False})
        self._setup_in_backward_optimizers()
        # Only Dynamo reads this, to split graphs, and it refuses less than the size of its first part.
        self.bucket_bytes_cap = max(self.bucket_bytes_cap, torch._C._distributed_c10d._DEFAULT_FIRST_BUCKET_BYTES)
        if url := self.reducer.native.dashboard_url:
            print(f"bucketline dashboard: {url}", file=sys.stderr, flush=True)
        if path := self.reducer.native.record_path:
            print(f"bucketline record: {path}", file=sys.stderr, flush=True)
        models.add(module, self)
        self._state_sync.connect(has_buffers=bool(self.modules_buffers))
        if arguments.get("init_sync", True):
            self._copy_state(0, self.broadcast_buffers or arguments.get("forward_sync_buffers") is not None)

    def set_policy(self, *, bucketing: PolicyLike | None = None, reduction: PolicyLike | None = None) -> None:
        """Changes either policy, or both, from the next step on. All ranks must call it; rank 0's arguments count.

        A bad policy raises on every rank, and changes nothing.
        """
        if self._is_in_join and self._join_config.enable and not self._join_config.throw_on_early_termination:
            raise RuntimeError("a rank that has joined cannot call set_policy; inside join, swap over HTTP instead")
        policies = (None if policy is None else as_policy(policy) for policy in (bucketing, reduction))
        self._settings = self.reducer.set_policy(*policies)

    def set_weight(self, weight: float | Tensor) -> None:
        """Sets this rank's weight in the mean of the next synchronised backward, which is otherwise 1.

        With the number of samples or tokens that its loss is a mean over, the gradient is the mean over all of them.
        """
        if not isinstance(weight, SupportsFloat):
            raise TypeError(f"a rank's weight must be a number, not {weight!r}")
        self.reducer.steps.set_weight(float(weight))

    def skip_batch(self) -> None:
        """Goes in place of backward on a rank that drops its batch, before or after its forward or an exception.

        The rank takes part in the step with weight 0, and receives the other ranks' mean. It then goes on to step its
        optimizer as they do.
        """
        self.reducer.offer_to_skip()
        # A forward in the other mode was an evaluation's, and not this batch's.
        if self.reducer.pending_forward != self.module.training:
            self._match_forward()
        self.reducer.pending_forward = None
        self.require_forward_param_sync = self.require_backward_grad_sync
        if self.require_backward_grad_sync and self._makes_steps():
            self.reducer.skip_step()

    def policy_state_dict(self) -> dict[str, Any]:
        """This rank's state of the reduction policy, such as its residuals. Each rank must save its own."""
        return policy_state.save(self.reducer.native, self.process_group)

    def load_policy_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `policy_state_dict` gave on this rank, in a job with the same ranks, model and policy."""
        policy_state.load(self.reducer.native, self.process_group, state)

    def plan(self) -> Plan:
        """The buckets that gradients are reduced in. It is provisional until the first step has shown their order."""
        return self.reducer.plan()

    def timings(self, last: int = 10) -> list[dict[str, Any]]:
        """Up to `last` of the most recent steps, oldest first, as the dashboard's `steps` route gives them.

        Only rank 0 has every rank's buckets. Another rank has its own, and the totals of the rest.
        """
        if last < 0:
            raise ValueError(f"last must not be negative, but is {last}")
        steps: list[dict[str, Any]] = json.loads(self.reducer.native.steps_json(min(last, sys.maxsize)))
        return steps

    def summary(self) -> dict[str, Any]:
        """The dashboard's figures and findings, as its `summary` route gives them, with the `status` route's answer.

        Call it on rank 0, which alone has every rank's buckets. It is not a collective call.
        """
        summary: dict[str, Any] = json.loads(self.reducer.native.summary_json())
        return summary

    def scalars(self) -> dict[str, float]:
        """The summary's main figures as a flat dict, for TensorBoard and other loggers. Call it on rank 0."""
        return scalars.flatten(self.summary())

    @property
    def dashboard_url(self) -> str | None:
        """The dashboard's address with its token, on rank 0 if the dashboard is on; else None."""
        return self.reducer.native.dashboard_url if self._settings.dashboard else None

    # Setting up

    @property
    def _module_parameters(self) -> list[Tensor]:
        """Those that PyTorch chooses its device by. It refuses a mix of device types, so it is shown only one."""
        parameters = self._unignored_parameters
        kind = "cuda" if any(each.is_cuda and each.requires_grad for each in parameters) else "cpu"
        return [each for each in parameters if each.device.type == kind] or parameters

    @_module_parameters.setter
    def _module_parameters(self, parameters: list[Tensor]) -> None:
        self._unignored_parameters = parameters

    def _ddp_init_helper(self, *_: Any) -> None:
        self._passing_sync_batchnorm_handle(self.module)
        declared = declare(
            self.module,
            self.parameters_to_ignore,
            self._delayed,
            tables_with_max_norm(self.module, self.parameters_to_ignore),
        )
        allocator.keep_memory_for(declared)
        step_guard.install()
        wrapper = weakref.ref(self)
        self.reducer = Reducer(
            self.process_group,
            declared,
            self._settings,
            lambda: getattr(wrapper(), "require_backward_grad_sync", True),
            Tracker(self, declared, self._settings.check_replicas),
        )
        self.reducer.disarm_when_dropped(self)
        self.logger = Logger(self._settings.model_name, self.process_group.rank(), self.process_group.size())  # type: ignore[assignment]
        self._replacement_check = ReplacementCheck(self.module, self.parameters_to_ignore, declared)
        self._state_sync = StateSync(self.module, self.process_group, self.reducer)
        self._lookups = Lookups(self.module, self.parameters_to_ignore, self.process_group.rank())
        self.reducer.steps.after_each = self._lookups.repeat_on_all_ranks

    def _update_process_group(self, new_process_group: dist.ProcessGroup) -> None:
        if not dist.distributed_c10d._rank_not_in_group(new_process_group):
            self.reducer._remove_autograd_hooks()
            self.process_group = new_process_group
            self._ddp_init_helper()
            self.reducer._set_manual_finalization_required(getattr(self, "require_manual_backward_finalization", False))
            for hook, state in self._comm_hooks:
                self.reducer.register_comm_hook(state, hook)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_replacement_check"], state["_state_sync"], state["_lookups"]
        # As with PyTorch's wrapper, a copy has no communication hook.
        settings = dataclasses.replace(self._settings, dashboard=None, record=None)
        return {**state, "_settings": settings, "_comm_hooks": [], "_join_hook": None}

    # Parameters and buffers

    def _copy_state(self, root: int, with_buffers: bool) -> None:
        self._state_sync.broadcast_parameters(shared_parameters(self.module, self.parameters_to_ignore), root)
        self._lookups.forget()
        if with_buffers:
            self._state_sync.broadcast_buffers(self._present_buffers(), root)
            self._state_sync.note_versions(self.named_module_buffers)

    def _present_buffers(self) -> dict[str, Tensor]:
        self._assign_modules_buffers()
        return self.named_module_buffers

    def will_sync_module_buffers(self) -> bool:
        is_due = self.require_forward_param_sync or self._state_sync.owes_broadcast
        has_buffers = bool(self.modules_buffers) or self._state_sync.any_rank_has_buffers
        return bool(is_due and self.broadcast_buffers and has_buffers)

    def _sync_buffers(self) -> None:
        if hasattr(self, "buffer_hook"):
            super()._sync_buffers()
            return
        # PyTorch's own also guards the buffers' versions, which ours never change and inference tensors do not have.
        root = self._find_common_rank(self._distributed_rank, True) if self._join_config.enable else 0
        self._default_broadcast_coalesced(authoritative_rank=root)

    def _default_broadcast_coalesced(
        self, bufs: Sequence[Tensor] | None = None, bucket_size: int | None = None, authoritative_rank: int = 0
    ) -> None:
        if bufs is not None:
            self._state_sync.broadcast_unnamed(bufs, authoritative_rank)
            return
        # A rank that has evaluated has had these buffers already, and takes part only for the ranks that have not.
        keep_own = self._state_sync.owes_broadcast and not self.require_forward_param_sync
        self._state_sync.broadcast_buffers(self._present_buffers(), authoritative_rank, keep_own)

    def _distributed_broadcast_coalesced(self, tensors: Sequence[Tensor], _: int, authoritative_rank: int = 0) -> None:
        self._state_sync.broadcast_unnamed(tensors, authoritative_rank)

    # Forward. Dynamo skips PyTorch's wrapper by its file name, and must be told to skip these too.

    @torch.compiler.disable
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self.reducer.before_forward(self.module.training)
        if self._settings.check_replicas:
            self._lookups.forward_began()
        if in_backward():
            # A checkpoint is repeating this forward. Its collectives would fall among the step's, or start another.
            return self._on_own_device(inputs, kwargs)
        if torch.is_grad_enabled() or hasattr(self, "buffer_hook") or (self._is_in_join and self._join_config.enable):
            return super()._pre_forward(*inputs, **kwargs)
        if self.require_forward_param_sync and self.will_sync_module_buffers():
            self._state_sync.share_for_evaluation(self._present_buffers())
        else:
            self._state_sync.continue_evaluation(self._present_buffers)
        return self._on_own_device(inputs, kwargs)

    def _on_own_device(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.device_ids:
            return inputs, kwargs
        device = torch.device(self.device_type, self.device_ids[0])
        moved_inputs, moved_kwargs = _to_kwargs(inputs, kwargs, device, self.use_side_stream_for_tensor_copies)
        return moved_inputs[0], moved_kwargs[0]

    @torch.compiler.disable
    def _post_forward(self, output: Any) -> Any:
        self._end_forward()
        if self.require_forward_param_sync:
            self._replacement_check.run()
            if self._makes_steps():
                self.reducer.prepare_for_backward(output)
            else:
                self.reducer.expect_no_gradients(output)
        elif torch.is_grad_enabled():
            self.reducer.skip_next_backward(output)
        return output

    def _makes_steps(self) -> bool:
        """A rank that has run out of input makes one for each forward of the others, frozen or not."""
        return not self.reducer.is_frozen() or (self._is_in_join and self._join_config.enable)

    def _end_forward(self) -> None:
        self._lookups.forward_ended()
        if self._check_sync_bufs_post_fwd() and not in_backward():
            self._sync_buffers()
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync and self.broadcast_buffers:
            self._state_sync.note_versions(self.named_module_buffers)

    @torch.compiler.disable
    def _match_forward(self) -> None:
        """Makes the collectives of a training forward, without running the module or expecting a backward."""
        with torch.enable_grad():
            # PyTorch cannot move an empty list of inputs to the device.
            self._pre_forward(None)
            self._end_forward()

    # Uneven inputs

    def join_hook(self, **kwargs: Any) -> Any:
        hook = super().join_hook(**kwargs)
        self._join_hook = weakref.ref(hook)
        _watch_joins_being_entered()
        return hook

    @property
    def _is_in_join(self) -> bool:
        """A `Join` that ends with an exception gives no sign, except that it drops its hooks."""
        return self._join_hook is not None and self._join_hook() is not None

    def _sync_final_model(self, is_last_joiner: bool) -> None:
        self._join_hook = None
        self.reducer.steps.end_join(self.reducer.native)
        self._authoritative_rank = self._find_common_rank(self._distributed_rank, is_last_joiner)
        self._copy_state(self._authoritative_rank, self.broadcast_buffers)

    def _match_all_reduce_for_bwd_pass(self) -> None:
        self.reducer.steps.shadow(self.reducer.native, counts=self._divide_by_initial_world_size)

    def _match_unused_params_allreduce(self) -> None:
        """The step itself has settled which parameters were used."""

    # Hooks

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in PyTorch, except that a call may wait for the future of the one before it."""
        # Under its own name, a bf16 hook is refused by any build of PyTorch that lacks NCCL.
        nameless: Any = functools.partial(hook)
        nameless.__name__ = ""
        self._check_comm_hook(nameless)
        self.reducer.register_comm_hook(state, hook)
        self._comm_hooks.append((hook, state))
        self.logger._set_comm_hook_name(getattr(hook, "__qualname__", repr(hook)))  # type: ignore[union-attr]

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        compresses = comm_hook_type == torch._C._distributed_c10d.BuiltinCommHookType.FP16_COMPRESS
        hook = default_hooks.fp16_compress_hook if compresses else default_hooks.allreduce_hook
        self.register_comm_hook(self.process_group, hook)

    def _setup_in_backward_optimizers(self) -> None:
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in self._unignored_parameters):
            self._register_fused_optim()

    def _register_fused_optim(self, *_: Any, **__: Any) -> None:
        raise refuse("optimizer-in-backward", "call optimizer.step() after backward")


@functools.cache
def _watch_joins_being_entered() -> None:
    """One `Join` may serve every epoch, and tells its joinables only that it ends."""
    original = Join.__enter__

    def enter(join: Join) -> Any:
        for joinable, hook in zip(join._joinables, join._join_hooks, strict=True):
            if isinstance(joinable, DistributedDataParallel):
                joinable._join_hook = weakref.ref(hook)
        return original(join)

    Join.__enter__ = enter  # type: ignore[assignment, method-assign]
