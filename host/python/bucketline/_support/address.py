"""Where the dashboard listens. It needs no PyTorch."""

import os

DEFAULT_DASHBOARD = "127.0.0.1:7070"


def dashboard_address(dashboard: bool | str | None) -> str | None:
    if dashboard is None:
        text = os.environ.get("BUCKETLINE_DASHBOARD", "").strip()
        switches = {"": False, "0": False, "false": False, "off": False, "1": True, "true": True, "on": True}
        dashboard = switches.get(text.lower(), text)
    if isinstance(dashboard, bool):
        return DEFAULT_DASHBOARD if dashboard else None
    if not isinstance(dashboard, str):
        raise TypeError(f"dashboard must be True, False or an address such as {DEFAULT_DASHBOARD!r}, not {dashboard!r}")
    return dashboard
