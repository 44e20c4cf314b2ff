"""The public names that need PyTorch."""

from ._amp.clip import clip_grad_norm_, clip_grad_value_
from ._amp.scaler import GradScaler
from ._ddp.wrapper import DistributedDataParallel
from ._masters.optimizer import MasterWeights

__all__ = ["DistributedDataParallel", "GradScaler", "MasterWeights", "clip_grad_norm_", "clip_grad_value_"]
