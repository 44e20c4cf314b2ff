"""How FSDP2 has laid a model out: its groups of parameters, and the ranks that share them."""

import weakref
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

_made_groups: "weakref.WeakValueDictionary[tuple[int, ...], dist.ProcessGroup]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Whole:
    """A parameter, with the shape that it has when gathered."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    trainable: bool


@dataclass(frozen=True, eq=False)
class Group:
    state: Any
    """FSDP's state of the module."""
    fsdp: Any
    """Its `FSDPParamGroup`."""
    members: dict[str, Any]
    """Its `FSDPParam` for each parameter, by name."""

    @property
    def ranks(self) -> list[int]:
        return sorted(self.fsdp.mesh_info.mesh.mesh.flatten().tolist())

    @property
    def replicas(self) -> dist.ProcessGroup | None:
        """The ranks that hold the same shards as this one, unless it is the only one."""
        group: dist.ProcessGroup | None = getattr(self.fsdp.mesh_info, "replicate_process_group", None)
        return group if group is not None and group.size() > 1 else None


def find_groups(model: nn.Module) -> list[Group]:
    """The last module's first, which is roughly how backward ends them."""
    places = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    states = dict.fromkeys(module._get_fsdp_state() for module in places if isinstance(module, FSDPModule))

    def name_of(member: Any) -> str:
        return f"{places.get(member._module_info.module, '')}{member._module_info.param_name}"

    return [
        Group(state, fsdp, {name_of(member): member for member in fsdp.fsdp_params})
        for state in reversed(states)
        for fsdp in reversed(_groups_of(state))
    ]


def _groups_of(state: Any) -> list[Any]:
    # A module has at most one in PyTorch 2.11.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def whole_parameters(groups: list[Group]) -> list[Whole]:
    """A type that takes no gradient is given as bytes, since the native side knows few of those."""
    parameters = ((name, member.sharded_param) for group in groups for name, member in group.members.items())
    return [
        Whole(name, each.shape, each.dtype if could_be_trained(each) else torch.uint8, each.requires_grad)
        for name, each in parameters
    ]


def could_be_trained(parameter: torch.Tensor) -> bool:
    return (parameter.is_floating_point() or parameter.is_complex()) and parameter.element_size() > 1


def all_ranks(groups: list[Group]) -> dist.ProcessGroup:
    """A group of the ranks that train this model together. It may be a collective call among them."""
    widest = max(groups, key=lambda group: len(group.ranks))
    if len(widest.ranks) == dist.get_world_size():
        return dist.distributed_c10d._get_default_group()
    mesh = widest.fsdp.mesh_info.mesh
    return cast(dist.ProcessGroup, mesh.get_group()) if mesh.ndim == 1 else _group_of(tuple(widest.ranks))


def _group_of(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    world = dist.distributed_c10d._world
    if _made_groups.get(ranks) not in world.pg_map:
        # The count names the script's later groups, so it must stay that of the ranks outside this one.
        count, world.group_count = world.group_count, -1
        try:
            _made_groups[ranks] = cast(dist.ProcessGroup, dist.new_group([*ranks], use_local_synchronization=True))
        finally:
            world.group_count = count
    return _made_groups[ranks]


def why_no_policy(groups: list[Group]) -> str | None:
    """None if a reduction policy can run between this model's replicas."""
    replicas = {group.replicas and tuple(dist.get_process_group_ranks(group.replicas)) for group in groups}
    if replicas == {None}:
        return (
            "a reduction policy runs between a sharded model's replicas, and this model has none; give fully_shard "
            "a mesh of two dimensions, (replicas, shards)"
        )
    if not hasattr(FSDPModule, "set_custom_all_reduce"):
        return (
            f"a reduction policy needs FSDP's hook set_custom_all_reduce, which PyTorch 2.16 has and "
            f"{torch.__version__} lacks"
        )
    if len(replicas) > 1:
        return "a reduction policy needs all of the model's FSDP groups to be replicated over the same ranks"
    # Such ranks hold copies of some parameters, which two policies could drive apart.
    if any(member.is_dtensor for group in groups for member in group.members.values()):
        return "a reduction policy cannot go with tensor parallelism"
    return None
