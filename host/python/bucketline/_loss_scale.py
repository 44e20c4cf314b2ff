"""The factor that a loss scaler has last scaled a loss by, for policies that keep state from step to step."""

current: float | None = None
"""None from a scaler's `update` until it scales the next loss."""
