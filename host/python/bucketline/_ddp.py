"""The wrapper: PyTorch's own, with its reducer replaced."""

# The base class has few annotations.
# mypy: allow-untyped-calls, allow-untyped-decorators

import dataclasses
import functools
import inspect
import json
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import distributed as stock

from . import _cuda, _step_guard
from ._backward import in_backward
from ._declared import ReplacementCheck, declare, shared_parameters
from ._logger import Logger
from ._nonfinite import Action
from ._plan import Plan
from ._policy import PolicyLike, as_policy
from ._reducer import Reducer
from ._settings import settle
from ._tensors import Staging, describe, to_send
from ._unreduced import Tracker

_STOCK_SIGNATURE = inspect.signature(stock.DistributedDataParallel.__init__)


def _refuse(feature: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"bucketline.DistributedDataParallel does not support {feature}; {remedy}")


def _check_supported(arguments: Mapping[str, Any]) -> None:
    if arguments.get("device_mesh") is not None:
        raise _refuse("device_mesh", "pass process_group=device_mesh.get_group()")
    if arguments.get("mixed_precision") is not None:
        raise _refuse("mixed_precision", "use torch.autocast, or bucketline.MasterWeights")
    if torch._dynamo.utils.get_optimize_ddp_mode() == "python_reducer":
        raise _refuse('optimize_ddp="python_reducer"', "leave torch._dynamo.config.optimize_ddp at its default")
    if (arguments.get("delay_all_reduce_named_params") is None) != (arguments.get("param_to_hook_all_reduce") is None):
        raise ValueError("delay_all_reduce_named_params and param_to_hook_all_reduce need to be set at the same time")


class DistributedDataParallel(stock.DistributedDataParallel):
    """`torch.nn.parallel.DistributedDataParallel` on bucketline's reducer. It takes all of that class's arguments.

    Args:
        bucketing: the policy that groups parameters into buckets: a built-in's name, the path of a `.wasm`
            component, or a `Policy` with a config. The default is "auto", which tunes the buckets by timing the job.
            `bucket_cap_mb` selects "size-cap", PyTorch's rule, as do deterministic algorithms and, on CUDA,
            `gradient_as_bucket_view`.
        reduction: the policy that combines a bucket over the ranks, given likewise. The default is the lossless "mean".
        dashboard: True, or "host:port", to serve live timings from rank 0. The default is taken from
            BUCKETLINE_DASHBOARD, and is otherwise off.
        record: a file in which rank 0 records the run, for `bucketline view`. If it exists it is left alone, and the
            record gets a numbered name beside it.
        check_replicas: False if the ranks' weights differ on purpose. By default, ranks whose weights have come to
            differ raise, and so does an optimizer's step on gradients that were not reduced.
            BUCKETLINE_CHECK_REPLICAS=0 changes the default.
        on_nonfinite: what follows when a gradient is infinite or NaN and no loss scaler handles that. "report" logs its
            step, rank and parameter. "skip" also leaves no gradient on any rank, and "raise" then raises on all.
    """

    reducer: Reducer  # type: ignore[assignment]
    _is_in_join = False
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
        arguments = dict(_STOCK_SIGNATURE.bind(self, module, *args, **kwargs).arguments)
        del arguments["self"]
        _check_supported(arguments)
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
        if arguments.get("init_sync", True):
            self._copy_state_from_rank_0(self.broadcast_buffers or arguments.get("forward_sync_buffers") is not None)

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
        self.reducer.set_weight(float(weight))

    def skip_batch(self) -> None:
        """Goes in place of backward on a rank that drops its batch, before or after its forward or an exception.

        The rank takes part in the step with weight 0, and receives the other ranks' mean. It then goes on to step its
        optimizer as they do.
        """
        self.reducer.offer_to_skip()
        if not self.reducer.has_forward:
            self._match_forward()
        self.require_forward_param_sync = self.require_backward_grad_sync
        if self.require_backward_grad_sync:
            self.reducer.skip_step()

    def _match_forward(self) -> None:
        if self.will_sync_module_buffers():
            self._sync_buffers()

    def plan(self) -> Plan:
        """The buckets that gradients are reduced in. It is provisional until the first step has shown their order."""
        return self.reducer.plan()

    def timings(self, last: int = 10) -> list[dict[str, Any]]:
        """Up to `last` of the most recent steps, oldest first, as the dashboard's `steps` route gives them."""
        if last < 0:
            raise ValueError(f"last must not be negative, but is {last}")
        steps: list[dict[str, Any]] = json.loads(self.reducer.native.steps_json(min(last, sys.maxsize)))
        return steps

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
        declared = declare(self.module, self.parameters_to_ignore, self._delayed)
        _step_guard.install()
        wrapper = weakref.ref(self)
        self.reducer = Reducer(
            self.process_group,
            declared,
            self._settings,
            lambda: getattr(wrapper(), "require_backward_grad_sync", True),
            Tracker(self, declared, self._settings.check_replicas),
        )
        self.logger = Logger(self._settings.model_name, self.process_group.rank(), self.process_group.size())  # type: ignore[assignment]
        self._replacement_check = ReplacementCheck(self.module, self.parameters_to_ignore, declared)

    def _copy_state_from_rank_0(self, with_buffers: bool) -> None:
        state: dict[str, Tensor] = {**shared_parameters(self.module, self.parameters_to_ignore)}
        if with_buffers:
            state.update(self.named_module_buffers)
        self.reducer.native.check_same("state", [(name, describe(tensor)) for name, tensor in state.items()])
        self._broadcast("the initial state", list(state.values()), 0)

    def _distributed_broadcast_coalesced(self, tensors: Sequence[Tensor], _: int, authoritative_rank: int = 0) -> None:
        self._broadcast("buffers", tensors, authoritative_rank)

    def _broadcast(self, what: str, tensors: Sequence[Tensor], root: int) -> None:
        native, devices = self.reducer.native, self.reducer.devices
        by_device: dict[_cuda.Device | None, list[Tensor]] = {device: [] for device in [None, *devices]}
        for tensor in tensors:
            device = _cuda.device_of(tensor)
            by_device[device if device in by_device else None].append(tensor)
        for device, those in by_device.items():
            # A device without parameters has no communicator, so its tensors go through main memory.
            staging, is_root = Staging(on_cpu=device is None), root == self.process_group.rank()
            plain = [to_send(each, staging.on_cpu) if is_root else staging.to_receive(each) for each in those]
            if device is not None:
                native.broadcast_on_device(what, root, devices.index(device), plain)
            elif plain or not devices:
                native.broadcast(what, root, plain)
            staging.copy_back()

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
        del state["_replacement_check"]
        # As with PyTorch's wrapper, a copy has no communication hook.
        settings = dataclasses.replace(self._settings, dashboard=None, record=None)
        return {**state, "_settings": settings, "_comm_hooks": []}

    # Forward. Dynamo skips PyTorch's wrapper by its file name, and must be told to skip these too.

    @torch.compiler.disable
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self.reducer.before_forward()
        if in_backward():
            # A checkpoint is repeating this forward. Its collectives would fall among the step's, or start another.
            return self._on_own_device(inputs, kwargs)
        return super()._pre_forward(*inputs, **kwargs)

    def _on_own_device(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.device_ids:
            return inputs, kwargs
        device = torch.device(self.device_type, self.device_ids[0])
        moved_inputs, moved_kwargs = _to_kwargs(inputs, kwargs, device, self.use_side_stream_for_tensor_copies)
        return moved_inputs[0], moved_kwargs[0]

    @torch.compiler.disable
    def _post_forward(self, output: Any) -> Any:
        if self._check_sync_bufs_post_fwd() and not in_backward():
            self._sync_buffers()
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync:
            self._replacement_check.run()
            self.reducer.prepare_for_backward(output)
        elif torch.is_grad_enabled():
            self.reducer.skip_next_backward()
        return output

    # Uneven inputs

    def join_hook(self, **kwargs: Any) -> Any:
        self._is_in_join = True
        return super().join_hook(**kwargs)

    def _sync_final_model(self, is_last_joiner: bool) -> None:
        self._is_in_join = False
        super()._sync_final_model(is_last_joiner)

    def _match_all_reduce_for_bwd_pass(self) -> None:
        self.reducer.shadow_step(counts=self._divide_by_initial_world_size)

    def _match_unused_params_allreduce(self) -> None:
        """The step itself has settled which parameters were used."""

    # Hooks

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in PyTorch, except that the hook is called for each bucket in turn once backward has ended."""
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
        raise _refuse("optimizer-in-backward", "call optimizer.step() after backward")
