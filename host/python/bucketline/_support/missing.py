"""Names a library that is not installed, with the command that gets it."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(user: str, library: str, requirement: str) -> Iterator[None]:
    """Goes around the import of `library`. If that is there but broken, its own error is the more useful one."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        message = f"{user} needs {library}, which is not installed; get it with `pip install {requirement}`"
        raise ModuleNotFoundError(message, name=library) from None
