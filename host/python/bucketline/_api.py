"""The public names that need PyTorch."""

from ._clip import clip_grad_norm_, clip_grad_value_
from ._ddp import DistributedDataParallel
from ._master_weights import MasterWeights
from ._scaler import GradScaler

__all__ = ["DistributedDataParallel", "GradScaler", "MasterWeights", "clip_grad_norm_", "clip_grad_value_"]
