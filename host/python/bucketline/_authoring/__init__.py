"""The `bucketline policy` command: from a new project to a policy in a running job."""

from .commands import add_commands

__all__ = ["add_commands"]
