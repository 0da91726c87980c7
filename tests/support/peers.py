"""Libraries whose answers the tests compare with. PyTorch is not among the extras: .ci/install provides it."""

import importlib

from tests.support import judges


def require(name):
    """Imports a library, or skips the test and names it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        judges.unavailable(f"{name} cannot be imported: {error}")


def torch():
    library = require("torch")
    library.set_num_threads(1)
    return library
