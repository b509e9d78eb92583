"""Python imports this as it starts. It runs the user's own `sitecustomize`, then our patches."""

import contextlib
import importlib
import os
import sys

_folder, _ours = os.path.dirname(__file__), sys.modules.pop(__name__)
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _folder]
try:
    importlib.import_module(__name__)
except ImportError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
    with contextlib.suppress(ImportError):  # this is another Python, such as the system's
        importlib.import_module("lightning_rtx._run.patches").install()
