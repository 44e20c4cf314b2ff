"""A reduction policy's state on one rank, as a dict of tensors and plain values.

`torch.distributed.checkpoint` takes equal keys on two ranks for copies, and loads only the keys that a new job's dict
has too. So each rank's part has a key of its own, and what only some steps have is saved as one value of bytes.
"""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .plan import parse_plan

VERSION = 1


def save(native: _native.Reducer, group: dist.ProcessGroup) -> dict[str, Any]:
    saved, progress = native.policy_state(), io.BytesIO()
    states = {name: values for name, state in saved.items() if (values := state.pop("values"))}
    torch.save({name: state for name, state in saved.items() if name in states or _has_begun(state)}, progress)
    own = {"states": states, "progress": progress.getvalue()}
    return {"version": VERSION, "policy": _policy(native), "ranks": group.size(), f"rank {group.rank()}": own}


def load(native: _native.Reducer, group: dist.ProcessGroup, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not {"version", "policy", "ranks"} <= state.keys():
        raise _refuse("it is not from policy_state_dict()")
    if state["version"] > VERSION:
        raise _refuse(
            f"it has format version {state['version']}, and this release reads up to {VERSION}; upgrade bucketline"
        )
    if state["ranks"] != group.size():
        raise _refuse(
            f"it is from a job of {state['ranks']} ranks, and this one has {group.size()}; leave it out to start afresh"
        )
    if state["policy"] != _policy(native):
        raise _refuse(
            f"it is that of {state['policy']!r}, and this model has {_policy(native)!r}; set that policy first"
        )
    if (own := state.get(f"rank {group.rank()}")) is None:
        raise _refuse(f"it has no part for rank {group.rank()}; each rank saves and loads its own")
    progress = torch.load(io.BytesIO(own["progress"]), weights_only=True)
    # Some savers leave an empty dict out.
    states = own.get("states", {})

    def of_parameter(name: str) -> dict[str, Any]:
        values = {key: _plain(each) for key, each in states.get(name, {}).items()}
        return {"runs": 0, "residual": None, "undelivered": None, **progress.get(name, {}), "values": values}

    try:
        native.load_policy_state({name: of_parameter(name) for name in {*states, *progress}})
    except ValueError as error:
        raise _refuse(str(error)) from None
    if any(each["residual"] and each["residual"] not in states.get(name, {}) for name, each in progress.items()):
        warnings.warn(
            "bucketline: the policy's residuals were saved but not loaded, since torch.distributed.checkpoint loads "
            "only those that the policy keeps at its start; save its state with torch.save to keep them",
            stacklevel=4,
        )


def _has_begun(state: Mapping[str, Any]) -> bool:
    return bool(state["runs"]) or state["undelivered"] is not None


def _policy(native: _native.Reducer) -> str:
    return parse_plan(native.plan_json()).reduction


def _plain(values: Tensor) -> Tensor:
    return values.detach().to("cpu", torch.float32).contiguous()


def _refuse(cause: str) -> ValueError:
    return ValueError(f"cannot load the policy's state: {cause}")
