"""A front end uses what `_session` and `_checkpoint` export, and no part behind that."""

import ast
import contextlib
import dataclasses
import sys
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from lightning_rtx import _checkpoint, _session
from tests.harness import Job, core, loops, sharded
from tests.harness.threads import noting_our_threads
from tests.package.scripts import ROOT
from tests.package.test_private_names import STANDARD, private_names

FRONT_ENDS = list((ROOT / "lightning_rtx/_frontends").rglob("*.py"))
EXPORTED = {getattr(each, name) for each in (_session, _checkpoint) for name in each.__all__}
OPEN = tuple(f"lightning_rtx.{name}" for name in ["_frontends", "_config", "_compat", "_errors"])
"""Front ends may use all of these."""
HANDLES = {"session", "checkpointer", "data", "cursor", "state", "world", "amp", "part"}
"""The names under which front ends hold objects of the core."""
LOOPS = [loops.trainer, loops.fabric, loops.accelerate, loops.transformers]
FP16 = {"enable": True, "init_loss_scaling": 128.0}
ELASTIC = {"elasticity": {"enabled": True, "global_batch_size": 8, "recover_oom": True}}


def job_with_data():
    tokens = torch.randint(16, (16, 5), generator=torch.manual_seed(0))
    dataset = [{"inputs": row, "labels": row} for row in tokens]
    make = partial(torch.nn.Embedding, 16, 4)
    return Job(make, lambda net, batch, *_: net(batch["inputs"]).square().mean(), dataset=dataset)


def test_no_front_end_reads_a_private_attribute_of_the_core():
    found = [list(private_names(path)) for path in FRONT_ENDS]
    own = STANDARD.union(*(defined for defined, _ in found))
    assert set().union(*(read for _, read in found)) - own == set()


def test_no_front_end_assigns_to_an_object_of_the_core():
    assigned = [
        ast.unparse(node)
        for path in FRONT_ENDS
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute)
        and not isinstance(node.ctx, ast.Load)
        and HANDLES & {name.lstrip("_") for name in ast.unparse(node.value).split(".")}
    ]
    assert assigned == []


def is_hidden_part(value):
    """Frozen values and enums are no parts, since nothing can be done to the run through them."""
    kind = type(value)
    is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen
    is_ours = kind.__module__.startswith("lightning_rtx") and not kind.__module__.startswith(OPEN)
    return is_ours and kind not in EXPORTED and not (is_frozen or isinstance(value, tuple | int))


@contextlib.contextmanager
def noting_reads():
    """Count each attribute that a front end reads of an exported class, and if it is a part."""
    reads = Counter()

    def read(owner, name):
        value = object.__getattribute__(owner, name)
        if sys._getframe(1).f_globals["__name__"].startswith("lightning_rtx._frontends"):
            reads[f"{type(owner).__name__}.{name}", is_hidden_part(value)] += 1
        return value

    with contextlib.ExitStack() as stack:
        for kind in EXPORTED:
            if isinstance(kind, type) and kind.__module__.startswith("lightning_rtx"):
                stack.enter_context(mock.patch.object(kind, "__getattribute__", read))
        yield reads


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_run_has_one_session_and_its_front_end_gets_no_part_of_it(loop):
    init = _session.Session.__init__
    with (
        noting_reads() as reads,
        mock.patch.object(_session.Session, "__init__", autospec=True, side_effect=init) as made,
    ):
        loop(job_with_data(), sharded(1) | ELASTIC | {"amp": {"enable": True}})
    assert ("Session.checkpointer", False) in reads
    assert [name for name, is_part in reads if is_part] == []
    assert made.call_count == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "config",
    [{}, sharded(3), {"local_steps": {"enable": True, "every": 2}}, {"amp": FP16}],
    ids=["default", "stage 3", "local steps", "fp16"],
)
def test_a_steady_step_starts_no_thread(config):
    def watch(net, optimizer):
        counts.append(sum(starts.values()))

    counts, starts = [], Counter()
    with noting_our_threads(starts):
        core(Job(steps=range(10), clip=0.1, watch=watch), config)
    assert counts[3] > 0
    assert counts[3:] == [counts[3]] * 7
