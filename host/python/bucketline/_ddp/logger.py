"""Stands where PyTorch's wrapper keeps its logger, which is tied to PyTorch's own reducer."""

from typing import Any


class Logger:
    """Keeps the few facts that `_get_ddp_logging_data` reports. Timings come from `timings()` instead."""

    def __init__(self, module_name: str, rank: int, world_size: int) -> None:
        self.strs_map = {"module_name": module_name}
        self.ints_map = {"rank": rank, "world_size": world_size}

    def _get_ddp_logging_data(self) -> Any:
        return self

    def set_error_and_log(self, error: str) -> None:
        self.strs_map["error"] = error
        self.ints_map["has_error"] = 1

    def _set_comm_hook_name(self, name: str) -> None:
        self.strs_map["comm_hook"] = name

    def _set_static_graph(self) -> None:
        self.ints_map["static_graph"] = 1

    def _set_uneven_input_join(self) -> None:
        self.ints_map["join_uneven_inputs"] = 1

    def set_runtime_stats_and_log(self) -> None:
        self.ints_map["iteration"] = self.ints_map.get("iteration", 0) + 1
