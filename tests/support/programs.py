import os
import shutil

import pytest


def require_program(*names):
    """The path of the first that is installed."""
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return path
