"""The job's log, or Python's own outside a component, as in a unit test."""

import logging
from types import SimpleNamespace

try:
    from wit_world.imports import log as log  # type: ignore[import-not-found]
except ModuleNotFoundError:
    _logger = logging.getLogger("bucketline_policy")
    log = SimpleNamespace(debug=_logger.debug, info=_logger.info, warn=_logger.warning, error=_logger.error)
