"""What `attach` returns for a model under FSDP2."""

import json
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from .. import _native
from .._backend.groups import rendezvous_of
from .._ddp import policy_state
from .._ddp.nonfinite import Action
from .._ddp.plan import Plan, parse_plan
from .._ddp.reducer import uncaught_exception
from .._policy import Policy, PolicyLike, as_policy
from .._support import models, scalars
from . import layout
from .replicas import Replicas
from .steps import ShardedSteps

NO_BUCKETING = "a sharded model's buckets are its FSDP groups, so it takes no bucketing policy"


@dataclass(frozen=True)
class ShardedSettings:
    model_name: str
    reduction: Policy | None
    dashboard: str | None
    record: str | None
    on_nonfinite: Action
    uses_cuda: bool


class Handle:
    """A sharded model's timings and policies. It lasts as long as the model, whether or not it is kept."""

    def __init__(self, model: nn.Module, groups: list[layout.Group], settings: ShardedSettings) -> None:
        self._ranks, refusal = layout.all_ranks(groups), layout.why_no_policy(groups)
        replicas = None if refusal else groups[0].replicas
        self._replicas = None if replicas is None else Replicas(groups, replicas)
        self._native = _native.ShardedModel(
            rendezvous_of(self._ranks),
            layout.whole_parameters(groups),
            [[*group.members] for group in groups],
            self._replicas.native if self._replicas else refusal or "",
            replicas is not None and dist.get_global_rank(self._ranks, 0) in dist.get_process_group_ranks(replicas),
            settings,
        )
        weakref.finalize(self, _shut_down, self._native)
        self._steps = ShardedSteps(model, groups, self._native, self._replicas, settings.on_nonfinite)
        for group in groups:
            group.fsdp._bucketline = self
        models.add(model, self)
        if url := self._native.dashboard_url:
            print(f"bucketline dashboard: {url}", file=sys.stderr, flush=True)
        if path := self._native.record_path:
            print(f"bucketline record: {path}", file=sys.stderr, flush=True)

    def set_policy(self, *, bucketing: PolicyLike | None = None, reduction: PolicyLike | None = None) -> None:
        """Changes the policy between the replicas from the next step on. All ranks must call it; rank 0's counts.

        A bad policy raises on every rank, and changes nothing.
        """
        if bucketing is not None:
            raise ValueError(NO_BUCKETING)
        if reduction is None:
            raise ValueError("give set_policy a reduction policy, on every rank")
        if self._steps.is_reducing:
            raise RuntimeError("set_policy must be called between steps, and FSDP has not ended this one")
        self._native.set_policy(as_policy(reduction))

    def policy_state_dict(self) -> dict[str, Any]:
        """This rank's state of the reduction policy. Each rank must save its own. It is empty without replicas."""
        return {} if self._replicas is None else policy_state.save(self._replicas.native, self._ranks)

    def load_policy_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `policy_state_dict` gave on this rank, in a job with the same mesh, model and policy."""
        if self._replicas is not None:
            policy_state.load(self._replicas.native, self._ranks, state)
        elif state:
            raise ValueError("cannot load the policy's state: no policy runs on this model; leave the state out")

    def plan(self) -> Plan:
        """A bucket for each of FSDP's groups."""
        return parse_plan(self._native.plan_json())

    def timings(self, last: int = 10) -> list[dict[str, Any]]:
        """As the wrapper's. Each rank also has `groups`, with the gathers of each bucket."""
        if last < 0:
            raise ValueError(f"last must not be negative, but is {last}")
        steps: list[dict[str, Any]] = json.loads(self._native.steps_json(min(last, sys.maxsize)))
        return steps

    def summary(self) -> dict[str, Any]:
        """The dashboard's figures and findings. Call it on rank 0."""
        summary: dict[str, Any] = json.loads(self._native.summary_json())
        return summary

    def scalars(self) -> dict[str, float]:
        """The summary's main figures as a flat dict, for TensorBoard and other loggers. Call it on rank 0."""
        return scalars.flatten(self.summary())

    @property
    def dashboard_url(self) -> str | None:
        """The dashboard's address with its token, on rank 0 if the dashboard is on; else None."""
        return self._native.dashboard_url


def _shut_down(native: _native.ShardedModel) -> None:
    native.shut_down(uncaught_exception())
