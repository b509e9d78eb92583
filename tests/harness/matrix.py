"""The feature matrix runs once. Each front end shows only that it passes a feature on."""

import pytest

from tests.harness import loops
from tests.harness.session import session

core = session
"""The loop that runs the whole matrix. No other line names it."""

FRONT_ENDS = [loops.trainer, loops.fabric, loops.careless_accelerate]
"""Those that take every section of the config."""

WHOLE_CONFIG_LOOPS = list(dict.fromkeys([core, *FRONT_ENDS]))


def matrix(names, rows, *, each_front_end):
    """As `parametrize`, for a test that also takes a loop as `run`.

    `core` runs all `rows`. The other front ends run the rows at the places `each_front_end`.
    """
    names = [names] if isinstance(names, str) else list(names)
    rows = [(row,) if len(names) == 1 else row for row in rows]
    others = [loop for loop in FRONT_ENDS if loop is not core]
    cases = [(core, *row) for row in rows]
    cases += [(loop, *rows[place]) for loop in others for place in each_front_end]
    return pytest.mark.parametrize(("run", *names), cases)
