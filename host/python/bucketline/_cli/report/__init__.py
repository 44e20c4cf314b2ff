"""`bucketline report`: a run's figures and findings without a browser. It needs no PyTorch."""

from .command import add_commands

__all__ = ["add_commands"]
