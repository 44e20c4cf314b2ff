"""Where the dashboard listens. It needs no PyTorch."""

from . import environment
from .switches import parse_switch

DEFAULT_DASHBOARD = "127.0.0.1:7070"


def dashboard_address(dashboard: bool | str | None) -> str | None:
    if dashboard is None:
        text = environment.read(environment.DASHBOARD) or "0"
        dashboard = text if (is_on := parse_switch(text)) is None else is_on
    if isinstance(dashboard, bool):
        return DEFAULT_DASHBOARD if dashboard else None
    if not isinstance(dashboard, str):
        raise TypeError(f"dashboard must be True, False or an address such as {DEFAULT_DASHBOARD!r}, not {dashboard!r}")
    return dashboard
