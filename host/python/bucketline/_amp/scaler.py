"""Loss scaling whose ranks reach one verdict a step."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.distributed.algorithms.join import Joinable, JoinHook, _JoinConfig
from torch.optim import Optimizer

from .. import _native
from .._ddp import loss_scale
from .._ddp.reducer import note_skipped
from .._masters.optimizer import MasterWeights
from .._support.precision import overwrite, values_of, widened
from . import scalars
from .voters import Voters

STATE_VERSION = 1


class GradScaler(torch.amp.GradScaler, Joinable):
    """`torch.amp.GradScaler` for ranks that skip a step together and keep one scale. It takes that class's arguments.

    The first `unscale_` or `step` of each optimizer since `update` is a collective call.

    Args:
        process_group: the ranks that agree. The default is all ranks, or this process alone if there is no group.
        all_reduce_overflow: False lets each rank judge by its own gradients.
        dynamic: False keeps the scale at `init_scale`. A step that overflows is still skipped.
    """

    _scale_in_use: float | None = None

    def __init__(
        self,
        *args: Any,
        process_group: dist.ProcessGroup | None = None,
        all_reduce_overflow: bool = True,
        dynamic: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._voters = Voters(process_group)
        self._all_reduce_overflow = all_reduce_overflow
        self._dynamic = dynamic
        if self._enabled:
            _check_rule(self.state_dict())

    # A step

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if isinstance(outputs, Iterable) and not isinstance(outputs, Tensor):
            return map(self.scale, outputs)
        self._scale_in_use = self.get_scale() if self._scale is None else scalars.read(self._scale)
        scaled: Tensor = super().scale(outputs)
        loss_scale.mark_scaled(scaled, self._scale_in_use)
        return scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the gradients by the scale, leaves sparse ones coalesced, and settles the verdict for `optimizer`."""
        if self._enabled:
            self._start_if_idle(optimizer)
        super().unscale_(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Steps `optimizer`, unless any rank's gradients for it overflowed."""
        if self._enabled and "closure" not in kwargs and self._must_skip(optimizer):
            self._per_optimizer_states[id(optimizer)]["stage"] = OptState.STEPPED
            parameters = _parameters(optimizer)
            if isinstance(optimizer, MasterWeights):
                optimizer._skip_step()
            note_skipped(parameters)
            return None
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the step, and moves the scale by the verdicts or to `new_scale`."""
        self._scale_in_use = None
        if not self._enabled or new_scale is not None:
            super().update(new_scale)
            return
        scale, clean_steps = self._check_scale_growth_tracker("update")
        states = self._per_optimizer_states
        verdicts = [scalars.read(each) for state in states.values() for each in state["found_inf_per_device"].values()]
        if not verdicts:
            raise AssertionError("No inf checks were recorded prior to update.")
        rule = self._growth_factor, self._backoff_factor, self._growth_interval
        moved, steps = _native.next_scale(scalars.read(scale), int(scalars.read(clean_steps)), any(verdicts), *rule)
        scalars.write(scale, moved if self._dynamic else scalars.read(scale))
        scalars.write(clean_steps, steps)
        states.clear()

    def _must_skip(self, optimizer: Optimizer) -> bool:
        """A fused optimizer is not left to skip by itself: SGD would keep a momentum that it never initialised."""
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        if state["stage"] is OptState.READY:
            if getattr(optimizer, "_step_supports_amp_scaling", False):
                self._check_inf_per_device(optimizer)
            else:
                self.unscale_(optimizer)
        return any(state["found_inf_per_device"].values())

    def _start_if_idle(self, optimizer: Optimizer) -> None:
        """A rank without gradients need not have scaled a loss, but must vote."""
        if self._scale is None and not _gradients(optimizer):
            self._lazy_init_scale_growth_tracker(torch.device(self._device))

    def _check_inf_per_device(self, optimizer: Optimizer) -> dict[str, Any]:
        """PyTorch asks again before a fused step, which must not cost a second vote."""
        self._start_if_idle(optimizer)
        return self._found_inf_per_device(optimizer) or super()._check_inf_per_device(optimizer)

    @torch.no_grad()
    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        gradients = _gradients(optimizer)
        if not allow_fp16 and any(gradient.dtype == torch.float16 for gradient in gradients):
            raise ValueError(
                "f16 gradients would vanish if they were unscaled in f16; wrap the optimizer in "
                "bucketline.MasterWeights, or keep the parameters in f32 and use torch.autocast"
            )
        if misjudged := loss_scale.find_misjudged(self, _parameters(optimizer)):
            # What their policies would keep of this step is off by the scale.
            note_skipped(misjudged)
        overflowed = _unscale(gradients, inv_scale)
        if self._all_reduce_overflow:
            overflowed = self._voters.any(overflowed)
        return {found_inf.device: scalars.write(found_inf, overflowed)}

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Equal to PyTorch's. The format's version is an attribute, as in a module's state."""
        state = OrderedDict(super().state_dict())
        state._metadata = {"": {"version": STATE_VERSION}}  # type: ignore[attr-defined]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of this class or of PyTorch's."""
        version = getattr(state_dict, "_metadata", {}).get("", {}).get("version", STATE_VERSION)
        if version > STATE_VERSION:
            raise ValueError(
                f"this GradScaler state has format version {version}, but this release reads up to {STATE_VERSION}; "
                f"upgrade bucketline"
            )
        if self._enabled and state_dict:
            _check_rule(state_dict)
        super().load_state_dict(state_dict)

    # Uneven inputs

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _ScalerJoinHook(self) if self._enabled else JoinHook()

    @property
    def join_device(self) -> torch.device:
        return self._voters.device

    @property
    def join_process_group(self) -> dist.ProcessGroup | None:
        return self._voters.group

    def _configure_join(self, config: _JoinConfig) -> None:
        if config.enable and config.is_first_joinable:
            raise ValueError("Join counts the iterations of its first entry, so list the scaler after the model")
        votes = self._enabled and self._all_reduce_overflow
        self._voters.expect_joins(votes and config.enable and not config.throw_on_early_termination)

    # `Join` assigns this when it is made, which is the only notice that it gives.
    _join_config = property(fset=_configure_join)  # type: ignore[assignment]


class _ScalerJoinHook(JoinHook):
    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler

    def main_hook(self) -> None:
        self._scaler._voters.join()

    def post_hook(self, is_last_joiner: bool) -> None:
        state = self._scaler.state_dict()
        scale, clean_steps = self._scaler._voters.reunite([state["scale"], state["_growth_tracker"]], is_last_joiner)
        self._scaler.load_state_dict({**state, "scale": scale, "_growth_tracker": int(clean_steps)})


def _check_rule(state: dict[str, Any]) -> None:
    for key in ("scale", "backoff_factor", "growth_interval"):
        if not 0 < state[key] < math.inf:
            raise ValueError(f"a GradScaler's {key} must be positive and finite, but is {state[key]}")


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    """With master weights, the model's parameters too."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return (
        parameters + [pair.parameter for pair in optimizer._pairs]
        if isinstance(optimizer, MasterWeights)
        else parameters
    )


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


def _unscale(gradients: list[Tensor], factor: Tensor) -> bool:
    """Returns whether any element is not finite afterwards."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        if gradient.is_sparse and not gradient.is_coalesced():
            overwrite(gradient, widened(gradient))
        values = values_of(gradient)
        if values.is_complex():
            values = torch.view_as_real(values.conj() if values.is_conj() else values)
        alike[values.device, values.dtype].append(values)
    flags = []
    # PyTorch's kernel checks before it multiplies, and takes bf16 on the CPU only.
    may_grow = bool(factor > 1)
    for (device, dtype), tensors in alike.items():
        if may_grow or (dtype == torch.bfloat16 and device.type != "cpu"):
            flags += [~values.mul_(factor.to(device)).isfinite().all() for values in tensors]
        else:
            flags.append(torch.zeros((), dtype=torch.float32, device=device))
            torch._amp_foreach_non_finite_check_and_unscale_(tensors, flags[-1], factor.to(device))
    return any(flags)
