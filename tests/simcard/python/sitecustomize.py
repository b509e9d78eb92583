"""Python imports this as it starts. `tests/simcard/run` has put its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

from simcard import startup

startup.install()

_others = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(__file__)]
if _shadowed := importlib.machinery.PathFinder.find_spec(__name__, _others):
    _shadowed.loader.exec_module(importlib.util.module_from_spec(_shadowed))
