"""The leg between replicas, on the reducer that the wrapper uses.

Under a policy FSDP's all-reduce does nothing, so each shard's `.grad` gets the gradient of its own replica. FSDP has
then dealt with padding, types, offloading and unused parameters. When backward ends, those gradients are reduced as a
wrapper's would be.
"""

import atexit
import dataclasses
import logging
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _native
from .._backend.groups import rendezvous_of
from .._ddp.declared import Declared
from .._ddp.forecast import Forecast
from .._ddp.optimizer_steps import OptimizerSteps
from .._ddp.plan import parse_plan
from .._ddp.settings import settle
from .._ddp.start import Start
from .._support import cuda
from .layout import Group, could_be_trained


class Replicas:
    def __init__(self, groups: list[Group], replicas: dist.ProcessGroup) -> None:
        """A collective call among the `replicas`."""
        self._size = replicas.size()
        self._members: list[Any] = []
        self._declared: list[Declared] = []
        self._indices: dict[Group, range] = {}
        for group in groups:
            named = {name: member for name, member in group.members.items() if could_be_trained(member.sharded_param)}
            self._indices[group] = range(len(self._members), len(self._members) + len(named))
            self._members += named.values()
            self._declared += (_declare(name, member) for name, member in named.items())
        devices = [*dict.fromkeys(each.device for each in self._declared if each.device)]
        names = [[*group.members] for group in groups]
        settings = settle({"module": nn.Module()}, "size-cap", "mean", False, None, False, "report")
        self._arming = _native.Arming(set(), [], False)
        self.native = _native.Reducer(
            rendezvous_of(replicas),
            self._arming,
            self._declared,
            devices,
            dataclasses.replace(settings, groups=names),
            lambda: None,
        )
        # At exit it must come before the wrapper's module closes the communicators that are left over.
        atexit.register(weakref.finalize(self, self.native.shut_down))
        # Its launches then cannot fall among FSDP's own collectives.
        self._forecast = Forecast([], gives_way=True) if devices else None
        self._optimizer_steps = OptimizerSteps([])
        self._plan_version: int | None = None
        self._has_had_policy = False
        self._states = {group.state for group in groups}
        self._has_warned = False
        # By parameter: the gradient that it had before this step, and the factor that turns a mean into FSDP's sum.
        self._taken: dict[int, tuple[Any, int]] = {}

    @property
    def is_in_use(self) -> bool:
        """It stays so after a swap back to `mean`, since the earlier policy may have gradient left to deliver."""
        if not self._has_had_policy and self._plan_version != self.native.plan_version:
            plan = parse_plan(self.native.plan_json())
            is_plain = all(bucket.recipe["total"] == "mean" and not bucket.recipe["wire"] for bucket in plan.buckets)
            self._plan_version, self._has_had_policy = plan.version, plan.reduction != "mean" or not is_plain
        return self._has_had_policy

    def take_over(self, group: Group, op: Any) -> bool:
        """Goes in place of FSDP's all-reduce of `group`, or says that it cannot."""
        if not self.is_in_use:
            return False
        if self._indices[group] and self._indices[group].start in self._taken:
            return True
        # Only the last backward tells of its end.
        if not group.state._state_ctx.is_last_backward or self._must_be_exact(group):
            return False
        for index in self._indices[group]:
            parameter = self._members[index].sharded_param
            self._taken[index] = (parameter.grad, 1 if op == dist.ReduceOp.AVG else self._size)
            parameter.grad = None
        return True

    def _must_be_exact(self, group: Group) -> bool:
        hooks = [member.sharded_param._post_accumulate_grad_hooks for member in group.members.values()]
        if any(hooks) or group.fsdp._all_reduce_hook is not None:
            cause = "a hook reads them during backward, and a reduction policy runs only afterwards"
        elif not self._states.issubset(group.state._state_ctx.all_states):
            # Each part is then a root, and none tells of the end of the whole backward.
            cause = "parts of the model are called without its forward, which a reduction policy needs"
        else:
            return False
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("bucketline").warning(
                "FSDP reduces the gradients of %s and its group exactly: %s", next(iter(group.members)), cause
            )
        return True

    @torch.no_grad()
    def step(self, loss_scale: float | None) -> float | None:
        """A collective call. One without gradients still takes up a swap. Returns the loss scale, if it is known."""
        taken, self._taken = self._taken, {}
        try:
            for index, (_, factor) in taken.items():
                if (gradient := self._members[index].sharded_param.grad) is not None:
                    stand_in = self._declared[index].tensor
                    stand_in.grad = gradient._local_tensor.to(stand_in.device, stand_in.dtype)
                    # Before the mean, since a replica that did not use the group has no factor.
                    if factor != 1:
                        stand_in.grad.mul_(factor)
                    self.native.hook(index, True)
            adds_to_last = False
            if taken and self.native.has_policy_state():
                is_accumulating = any(earlier is not None for earlier, _ in taken.values())
                adds_to_last = self._optimizer_steps.follows_a_pass() and is_accumulating
                loss_scale = loss_scale or self._optimizer_steps.scale_of_pytorchs_scaler()
            self.native.begin(Start(loss_scale=loss_scale, adds_to_last=adds_to_last, forecast=self._forecast))
            self.native.finish()
        finally:
            for index, (member, declared) in enumerate(zip(self._members, self._declared, strict=True)):
                if index in taken or declared.tensor.grad is not None:
                    earlier = taken[index][0] if index in taken else member.sharded_param.grad
                    _deliver(member, declared.tensor.grad, earlier)
                    declared.tensor.grad = None
        return loss_scale

    def forget(self) -> None:
        """FSDP has dropped all gradients, after a backward that raised."""
        self._taken.clear()


def _declare(name: str, member: Any) -> Declared:
    """FSDP replaces a parameter when it leaves the meta device, so the reducer gets a stand-in without memory."""
    parameter, shape = member.sharded_param, member.sharded_size
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    stand_in = torch.empty((), dtype=dtype, device="cpu" if member.offload_to_cpu else member.device).expand(shape)
    return Declared(
        name=name,
        tensor=nn.Parameter(stand_in),
        device=cuda.device_of(stand_in),
        dtype=dtype,
        shape=shape,
        strides=torch.empty(shape, device="meta").stride(),
        order=None,
        sparse=False,
        trainable=parameter.requires_grad,
        delayed=False,
        is_compared=False,
    )


def _deliver(member: Any, mean: Tensor | None, earlier: Any) -> None:
    parameter = member.sharded_param
    own, parameter.grad = parameter.grad, earlier
    if mean is None:
        return
    if earlier is not None:
        earlier._local_tensor.add_(mean.to(earlier._local_tensor))
    elif own is not None:
        if own._local_tensor is not mean:
            own._local_tensor.copy_(mean)
        parameter.grad = own
    else:
        # Only other replicas used it.
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        parameter.grad = member.to_sharded_dtensor(mean.to(parameter.device, dtype, copy=True))
