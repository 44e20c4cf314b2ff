"""The error that the command shows without a traceback."""


class UserError(Exception):
    """Its text names the cause and the way out."""
