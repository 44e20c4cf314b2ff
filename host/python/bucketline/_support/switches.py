"""The words by which an environment variable turns something on or off."""

_MEANINGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def parse_switch(text: str) -> bool | None:
    """None if it is no such word."""
    return _MEANINGS.get(text.lower())
