"""`attach`, and its choice between FSDP2 and the composable `replicate`."""

import logging
import os

from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._ddp.nonfinite import Action, checked_action
from .._ddp.settings import record_path
from .._ddp.wrapper import DistributedDataParallel
from .._policy import Policy, PolicyLike, as_policy
from .._support import environment
from .._support.address import dashboard_address
from . import composable, layout
from .handle import NO_BUCKETING, Handle, ShardedSettings


def attach(
    model: nn.Module,
    *,
    bucketing: PolicyLike | None = None,
    reduction: PolicyLike | None = None,
    dashboard: bool | str | None = None,
    record: str | os.PathLike[str] | None = None,
    on_nonfinite: Action = "report",
) -> Handle | DistributedDataParallel:
    """Gives a model under `fully_shard` or `replicate` the dashboard, the record and reduction policies.

    All ranks must call it, on the root module. The model is then trained as before. The result has `timings`,
    `summary`, `scalars`, `plan`, `set_policy`, `policy_state_dict`, `load_policy_state_dict` and `dashboard_url`.

    The arguments are those of `DistributedDataParallel`. Under `fully_shard`, the `reduction` policy runs between the
    replicas of a two-dimensional mesh, and there is no `bucketing`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach takes a torch.nn.Module, not {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)
    if (state := composable.state_of(model)) is not None:
        if state.has_initialized:
            raise RuntimeError("replicate has made its wrapper already; call attach once, before the first forward")
        options = {"bucketing": bucketing, "reduction": reduction, "dashboard": dashboard, "record": record}
        return composable.wrap(state, state.lazy_init, {**options, "on_nonfinite": on_nonfinite})
    groups = _checked_groups(model)
    if bucketing is not None:
        raise ValueError(NO_BUCKETING)
    settings = ShardedSettings(
        model_name=type(model).__name__,
        reduction=_reduction(reduction, layout.why_no_policy(groups)),
        dashboard=dashboard_address(dashboard),
        record=record_path(record),
        on_nonfinite=checked_action(on_nonfinite),
        uses_cuda=groups[0].fsdp.device.type == "cuda",
    )
    return Handle(model, groups, settings)


def _checked_groups(model: nn.Module) -> list[layout.Group]:
    groups = layout.find_groups(model)
    if not groups:
        raise ValueError(
            "attach takes a model under fully_shard or replicate, and this one is under neither; wrap a plain model in "
            "bucketline.DistributedDataParallel"
        )
    if not isinstance(model, FSDPModule):
        raise ValueError(
            "only parts of this model are sharded; call fully_shard on the whole of it too, and then attach"
        )
    if any(hasattr(group.fsdp, "_bucketline") for group in groups):
        raise RuntimeError("bucketline is attached to this model already; use what that call returned")
    if (device := groups[0].fsdp.device).type not in ("cpu", "cuda"):
        raise ValueError(f"bucketline works on the CPU and on CUDA, but this model is sharded on {device}")
    return groups


def _reduction(given: PolicyLike | None, refusal: str | None) -> Policy | None:
    """The environment speaks of all of a job's models, so what does not suit this one is no error."""
    if environment.read(environment.BUCKETING):
        logging.getLogger("bucketline").warning("%s is ignored: %s", environment.BUCKETING, NO_BUCKETING)
    policy = environment.read_policy(environment.REDUCTION) if given is None else as_policy(given)
    if policy is None or (policy._source, policy._config_json) == ("mean", "{}"):
        return None
    if refusal is None:
        return policy
    if given is not None:
        raise ValueError(refusal)
    logging.getLogger("bucketline").warning("%s is ignored: %s", environment.REDUCTION, refusal)
    return None
