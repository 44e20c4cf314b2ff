"""What Lightning's DDP strategy does differently on bucketline. Lightning comes under two names, which share this."""

from abc import ABC
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .._ddp.wrapper import DistributedDataParallel
from . import checkpoints


# Python lets a strategy with this mixin replace Lightning's as a base only if both have the same root.
class WrapsWithBucketline(ABC):
    model: Any
    lightning_module: Any
    determine_ddp_device_ids: Callable[[], list[int] | None]
    _ddp_kwargs: dict[str, Any]
    _state_after_fit: dict[str, Any] | None = None

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        self._state_after_fit = None
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)  # type: ignore[misc]
        is_manual = isinstance(self.model, DistributedDataParallel) and not self.lightning_module.automatic_optimization
        if is_manual and self.model.require_backward_grad_sync:
            # The wrapper checks this in a synchronised forward, and here no forward is one.
            self.model._replacement_check.run()
            # Lightning shows the reducer the loss only under `find_unused_parameters`. Without it, a rank whose loss
            # reaches no parameter would miss the step.
            self.model.reducer.prepare_for_backward(closure_loss)

    def _policy_state(self) -> dict[str, Any] | None:
        wrappers = checkpoints.wrappers_among([self.model])
        return checkpoints.state_of(wrappers[0]) if wrappers else self._state_after_fit

    def teardown(self) -> None:
        # Lightning unwraps the model here, and a checkpoint may still follow.
        self._state_after_fit = self._policy_state()
        super().teardown()  # type: ignore[misc]

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # One with the weights alone is not resumed from.
        if "optimizer_states" in checkpoint and (own := self._policy_state()):
            checkpoint = {**checkpoint, checkpoints.KEY: checkpoints.gather(own)}
        super().save_checkpoint(checkpoint, *args, **kwargs)  # type: ignore[misc]

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)  # type: ignore[misc]
        for wrapper in checkpoints.wrappers_among([self.model]):
            checkpoints.restore(wrapper, checkpoint.get(checkpoints.KEY))
