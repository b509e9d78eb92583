"""One description of a training run, a loop for each front end, and a plain-torch reference.

    job = Job(accumulation=2, clip=0.05)
    assert_close(core(job, sharded(3)).weights, one_process(job))

`core` is the loop that the feature matrix runs through. `loops` has those of the front ends.
"""

from tests.harness import loops
from tests.harness.configs import EXACT, exact, sharded
from tests.harness.frameworks import accelerator_for, fabric_for, fresh_accelerate, make_trainer
from tests.harness.job import Job, Result, shared_folder
from tests.harness.matrix import core, matrix
from tests.harness.reference import assert_close, comparing_replicas, one_process

__all__ = [
    "EXACT",
    "Job",
    "Result",
    "accelerator_for",
    "assert_close",
    "comparing_replicas",
    "core",
    "exact",
    "fabric_for",
    "fresh_accelerate",
    "loops",
    "make_trainer",
    "matrix",
    "one_process",
    "sharded",
    "shared_folder",
]
