"""`bucketline run` puts this folder on PYTHONPATH, so that Python imports this file before the script.

That reaches every process of the job, also those that a trainer or a shell script starts.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_one() -> None:
    """Python imports only the first module of this name."""
    here = os.path.dirname(__file__)
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_the_hidden_one()
finally:
    # The job may also start an unrelated Python, which has no bucketline.
    if importlib.util.find_spec("bucketline") is not None:
        from bucketline._run.hooks import install

        install()
