"""A script's subclass stays what it is, so that it can be pickled, and gets one of our classes for a base."""


def replace_base(kind: type, stock: type, ours: type) -> None:
    """Puts `ours`, which derives from `stock`, between `kind` and `stock`."""
    for each in [each for each in kind.__mro__ if stock in each.__bases__]:
        each.__bases__ = tuple(ours if base is stock else base for base in each.__bases__)
