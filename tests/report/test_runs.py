"""The report of real runs. A planted delay is many times the step, so the verdict is not close."""

import contextlib
import gc
import io
import json
import time
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

import lightning_rtx as rtx
from lightning_rtx._comm import Communicator, links
from lightning_rtx._params.frozen import streams
from tests.compare import bits, gathered
from tests.harness import Job, loops, models, sharded, shared_folder

DELAY, STEPS = 0.15, 8
LOOPS = [loops.trainer, loops.fabric, loops.accelerate, loops.transformers]


class Samples(Dataset):
    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        time.sleep(self.delay)
        return dict.fromkeys(["inputs", "labels"], models.random_tokens(index, 0)[0])


@contextlib.contextmanager
def slow_link(delay):
    """Each wait for the ring's messages takes longer."""
    with pytest.MonkeyPatch.context() as patch:
        for link in (links.PointToPointLink, links.CollectiveLink, links.StagedLink):
            stock = link.finish
            patch.setattr(link, "finish", lambda self, f=stock: (time.sleep(delay), f(self)))
        yield


def wide_layers():
    return torch.nn.Linear(models.WIDTH, 8192), torch.nn.Linear(8192, models.WIDTH)


def capturing():
    gc.collect()  # which ends the reports of earlier tests
    return contextlib.redirect_stderr(io.StringIO())


def untied():
    net = models.Net()
    net.head.weight = torch.nn.Parameter(net.head.weight.detach().clone())
    return net


def planted(cause, rank):
    def loss(net, batch, *args):
        # For a verdict of compute, every wait of a busy machine must stay under a fifth.
        time.sleep(DELAY * (4 * (cause == "compute") + ((cause, rank) == ("straggler", 1))))
        return models.plain_loss(net, batch["inputs"], *args)

    return Job(untied, loss, dataset=Samples(DELAY * (cause == "data")), batch_size=1)


def reported(run, job, config, device):
    """Give the report's data, and all that the ranks have printed."""
    path = shared_folder() / "report.json"
    with capturing() as printed:
        run(job, config | {"report": {"path": path}}, device)
        gc.collect()  # a run that has no ring to close reports as it is dropped
    printed = "".join(gathered(printed.getvalue()))
    return json.loads(path.read_text()), printed


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", LOOPS)
@pytest.mark.parametrize("cause", ["data", "straggler", "link", "compute"])
def test_the_verdict_names_a_planted_cause(rank, device, run, cause):
    with slow_link(DELAY * (cause == "link")):
        found, printed = reported(run, planted(cause, rank), {}, device)
    assert found["verdict"] == cause, printed
    assert printed.count("lightning-rtx report after 8 steps on 2 ranks") == 1
    assert printed.count(f"Verdict: {cause}.") == 1
    assert found["split_ms"][cause] > 0.8 * 1000 * DELAY, printed
    assert found["samples_per_second"] == pytest.approx(2 * 1000 / found["step_ms"], rel=0.25)
    assert (len(found["peak_memory_bytes"]), found["skipped_steps"]) == (2, 0)
    assert found["bytes_saved"] > found["bytes_sent"] > 0
    if cause == "straggler":
        assert found["slowest_rank"] == 1


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:A run of .* is too short")
@pytest.mark.parametrize(
    "config",
    [sharded(1), sharded(3), {"local_steps": {"enable": True}}],
    ids=["stage 1", "stage 3", "local steps"],
)
def test_a_slow_rank_is_found_with_any_exchange(rank, device, config):
    found, printed = reported(loops.fabric, planted("straggler", rank), config, device)
    assert (found["verdict"], found["slowest_rank"]) == ("straggler", 1), printed


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_slow_rank_is_found_with_the_ring_off(rank):
    """On simulated cards an all-reduce blocks inside DDP's backward, where a real one does not."""
    config = {"ring": {"enable": False}}
    found, printed = reported(loops.fabric, planted("straggler", rank), config, "cpu")
    assert (found["verdict"], found["slowest_rank"]) == ("straggler", 1), printed


def plain_loop(rank, device, cause, steps=STEPS, **report):
    torch.manual_seed(0)
    model = DistributedDataParallel(models.Net().to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: time.sleep(4 * DELAY * (cause == "compute")))
    with rtx.Ring(report=report) as ring:
        ring.attach(model)
        for step in range(steps):
            time.sleep(DELAY * (cause == "data" or (cause, rank) == ("straggler", 1)))
            models.plain_loss(model, models.random_tokens(step, rank).to(device), 0, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
    return bits(model.parameters())


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("cause", ["data", "straggler", "link", "compute"])
def test_a_loop_of_plain_ddp_without_a_loader_gets_its_verdict(rank, device, cause):
    path = shared_folder() / "report.json"
    with slow_link(DELAY * (cause == "link")):
        plain_loop(rank, device, cause, steps=14, path=path)
    Communicator.of(device=torch.device(device)).barrier()
    assert json.loads(path.read_text())["verdict"] == cause


@pytest.mark.slow
@pytest.mark.ranks(1, 2)
def test_uploads_that_nothing_hides_are_named(rank, device):
    def make():
        net = models.Net()
        for _ in range(4):  # more than are kept ahead
            net.blocks.append(torch.nn.Sequential(*wide_layers()).requires_grad_(False))
        return net

    stock = streams._copy
    config = {"offload": {"frozen": True, "resident_gib": 0}}
    with mock.patch.object(streams, "_copy", lambda each: (time.sleep(DELAY), stock(each))):
        found, printed = reported(loops.fabric, Job(make, steps=range(STEPS)), config, device)
    assert found["verdict"] == "upload", printed
    assert "uploads" in printed


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_it_comes_once_early_can_be_turned_off_and_changes_no_bit(rank):
    found = {}
    for enable in (True, False):
        with capturing() as printed:
            weights = plain_loop(rank, "cpu", None, steps=210, enable=enable)
        titles = [line for line in printed.getvalue().splitlines() if line.startswith("lightning")]
        found[enable] = weights, titles
    expected = [
        "lightning-rtx report so far, after 100 steps on 2 ranks",
        "lightning-rtx report after 210 steps on 2 ranks",
    ]
    assert found[True] == (found[False][0], [] if rank else expected)
    assert not found[False][1]


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_file_that_cannot_be_written_ends_no_run(rank):
    (blocker := shared_folder() / f"file{rank}").touch()
    with capturing() as printed:
        plain_loop(rank, "cpu", None, steps=102, path=blocker / "report.json")
    assert printed.getvalue().count("Verdict") == (0 if rank else 2)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_parts_reach_the_metrics_and_the_profiler(rank):
    with torch.profiler.profile() as profile:
        result = loops.fabric(Job(steps=range(6)), {}, "cpu")
    metrics = result.ring._session.metrics
    waits = [f"rtx/{part}_wait_ms" for part in ("data", "link", "straggler", "upload")]
    parts = [metrics[name] for name in ("rtx/compute_ms", *waits)]
    assert sum(parts) == pytest.approx(metrics["rtx/step_ms"])
    assert gathered(parts) == [parts] * 2
    names = {event.name for event in profile.events()}
    wanted = ["a bucket", "the exchange of gradients", "the agreement on a step"]
    assert names >= {f"rtx: {name}" for name in wanted}


@pytest.mark.parametrize("path", ["report.txt", "", 3, "report"])
def test_a_file_of_another_kind_is_refused(path):
    with pytest.raises(rtx.ConfigError, match=r"report.path=.* ends in .json or .html"):
        rtx.RTXConfig(report={"path": path})


@pytest.mark.ranks(2)
def test_a_parameter_that_ddp_ignores_may_have_another_size_on_each_rank(rank):
    module = torch.nn.Linear(4, 1)
    module.own = torch.nn.Parameter(torch.zeros(1 + 1000 * rank))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["own", ".own"])
    model = DistributedDataParallel(module)
    with rtx.Ring() as ring:
        ring.attach(model)
        model(torch.full((1, 4), 2.0 * rank)).sum().backward()
    assert module.weight.grad.tolist() == [[1.0] * 4]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("local_steps", [None, {}])
def test_ranks_of_which_only_one_reports_are_refused_by_name(rank, local_steps):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    ring = rtx.Ring(local_steps=local_steps, report={"enable": rank == 0})
    with ring, pytest.raises(rtx.RingError, match=r"disagree on report\.enable"):
        ring.attach(model)
