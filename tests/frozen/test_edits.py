"""An offloaded weight is read, edited, copied and saved as a resident one is."""

import copy
import ctypes
import io

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_model
from torch import nn

from lightning_rtx import RTXError
from tests.frozen.models import (
    WIDTH,
    Base,
    assert_same_bits,
    beside_resident,
    frozen,
    is_offloaded,
    loss_of,
    running,
)
from tests.harness import exact


def rebind(net, weight):
    weight.data = weight.data * 0.5


def rebind_and_back(net, weight):
    before, weight.data = weight.data, torch.zeros_like(weight)
    net(torch.zeros(1, 1, dtype=torch.long, device=weight.device))
    weight.data = before


def edit_the_source_of_a_rebinding(net, weight):
    weight.data = source = torch.ones_like(weight)
    source.mul_(0.01)


def edit_through_an_alias_of_a_rebinding(net, weight):
    source = torch.ones_like(weight)
    weight.data = source[:]
    source.mul_(0.01)


def tie_by_data(net, weight):
    other = nn.Parameter(torch.zeros_like(weight))
    other.data = weight.data
    net(torch.zeros(1, 1, dtype=torch.long, device=weight.device))
    other.data.mul_(2)


def wrap_again(net, weight):
    net.blocks[1].narrow.weight = nn.Parameter(weight, requires_grad=False)
    weight.mul_(0.5)


def edit_a_view_later(net, weight):
    rows = weight[3:9]
    net(torch.zeros(1, 1, dtype=torch.long, device=weight.device))
    rows.zero_()


EDITS = {
    "in place": lambda net, weight: weight.mul_(0.5),
    "through data": lambda net, weight: weight.data.add_(0.01),
    "an item": lambda net, weight: weight.__setitem__((3, slice(4)), 2.0),
    "out": lambda net, weight: torch.mul(weight, 0.5, out=weight),
    "foreach": lambda net, weight: torch._foreach_mul_([weight, net.head.weight], 0.5),
    "init": lambda net, weight: nn.init.eye_(weight),
    "state_dict": lambda net, weight: net.state_dict()["blocks.1.narrow.weight"].zero_(),
    "load": lambda net, weight: net.load_state_dict(
        {k: v / 2 for k, v in net.state_dict().items()}
    ),
    "replace": lambda net, w: setattr(net.blocks[1].narrow, "weight", nn.Parameter(w / 2, False)),
    "dtype and back": lambda net, weight: net.blocks[1].narrow.bfloat16().float(),
    "host and back": lambda net, weight: net.blocks[1].narrow.cpu().to(net.head.weight.device),
    "a copy": lambda net, weight: copy.deepcopy(weight).zero_(),
    "a copy on the host": lambda net, weight: weight.to("cpu", copy=True).zero_(),
    "a shallow copy": lambda net, weight: copy.copy(weight).zero_(),
} | {
    each.__name__: each
    for each in [
        rebind,
        rebind_and_back,
        edit_the_source_of_a_rebinding,
        edit_through_an_alias_of_a_rebinding,
        tie_by_data,
        wrap_again,
        edit_a_view_later,
    ]
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.filterwarnings("ignore:Ranks 0 and 1 differ")
def test_an_edit_on_one_rank_is_kept_there_and_reaches_no_other(edit, rank, device):
    def script(run):
        losses = [run.step()]
        if rank == 0:
            with torch.no_grad():
                EDITS[edit](run.net, run.net.blocks[1].narrow.weight)
        return losses + [run.step() for _ in range(4)]

    beside_resident(script, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_collective_of_the_scripts_own_edits_a_weight(is_async, rank, device):
    def script(run):
        weights = [block.narrow.weight.data for block in run.net.blocks]
        for weight in weights:
            weight.mul_(1 + rank)
        works = [dist.broadcast(weight, 1, async_op=is_async) for weight in weights]
        for work in filter(None, works):
            work.wait()
        return [run.step(), run.step()]

    beside_resident(script, device)


class Codebook(nn.Linear):
    """Its forward moves its frozen weight."""

    def forward(self, hidden):
        if self.training:
            self.weight.data.lerp_(hidden.detach().mean((0, 1)).expand_as(self.weight), 0.1)
        return super().forward(hidden)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Ranks 0 and 1 differ")
@pytest.mark.filterwarnings("ignore:.*kipp")
def test_a_skipped_step_takes_back_what_its_forward_did_to_a_weight(device):
    def script(run):
        run.step(loss_of=lambda model, batch: loss_of(model, batch) * torch.nan)
        losses = [run.step()]
        run.step(loss_of=lambda model, batch: loss_of(model, batch) * torch.nan)
        return [*losses, run.step()]

    beside_resident(script, device, make=lambda: Base(linear=Codebook))


@pytest.mark.ranks(1)
def test_backward_uses_the_cast_that_forward_made_even_if_the_weight_has_changed_since(device):
    def edited_before_backward(model, batch):
        loss = loss_of(model, batch)
        for block in run_net[-1].blocks:
            block.narrow.weight.data.mul_(2)
        return loss

    def script(run):
        run_net.append(run.net)
        return [run.step(loss_of=edited_before_backward) for _ in range(2)]

    run_net = []
    beside_resident(script, device, mixed_precision="bf16")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("first_step", [0, 16])
def test_an_average_in_half_precision_does_not_stall(device, first_step):
    config = frozen(exact(amp={"enable": True, "dtype": "bf16", "level": "o2"}))
    with running(config, device) as run:
        weight = run.net.blocks[1].narrow.weight
        weight.data.fill_(1)
        for _ in range(first_step):
            run.step()
        for _ in range(20):
            run.step()
            weight.data.lerp_(torch.full_like(weight, 2), 0.001)
        assert weight.float().mean().item() == pytest.approx(2 - 0.999**20, abs=3e-3)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("level", ["o2", "o3"])
def test_a_load_is_not_taken_for_the_update_of_an_average(device, level):
    config = frozen(exact(amp={"enable": True, "dtype": "bf16", "level": level}))
    with running(config, device) as run:
        run.step()
        run.net.load_state_dict({name: value / 2 for name, value in run.weights().items()})
        run.step()
        assert is_offloaded(run.net.blocks[1].narrow.weight)


@pytest.mark.ranks(1)
def test_an_edit_that_could_be_lost_is_refused(device):
    with running(frozen(), device) as run:
        weight = run.net.head.weight
        for edit in (lambda: weight.set_(torch.ones(3, device=device)), lambda: weight.resize_(3)):
            with pytest.raises(RTXError, match="frozen holds in host"):
                edit()
        if device == "cpu":
            with pytest.raises(ValueError, match="read-only"):
                weight.numpy()[0] = 0


@pytest.mark.ranks(2)
def test_a_weight_reads_as_a_resident_one(device):
    def script(run):
        weight = run.net.blocks[0].narrow.weight
        assert isinstance(weight, nn.Parameter)
        assert (weight.device.type, weight.shape) == (device, (WIDTH, 2 * WIDTH))
        text = torch.tensor(list(repr(weight).encode()))
        views = weight.T[5], weight.chunk(2)[1], weight.reshape(-1)[::7], weight.half().cpu()
        return [text, torch.tensor(weight.tolist()), weight.norm(), weight[2, 3], *views]

    beside_resident(script, device)


def equal_blocks():
    net = Base()
    for block in net.blocks:
        block.load_state_dict(net.blocks[0].state_dict())
    return net


@pytest.mark.ranks(2)
def test_the_main_process_saves_alone_and_only_true_ties_are_taken_for_ties(rank, device, tmp_path):
    with running(frozen(), device, equal_blocks) as run:
        run.step()
        expected = run.weights()
        if rank == 0:
            assert len({p.data_ptr() for p in run.net.parameters()}) == len([*run.net.parameters()])
            save_model(run.net, tmp_path / "net.safetensors")
            saved = load_file(tmp_path / "net.safetensors")
            assert len(saved) == len(expected) - 1
            assert_same_bits(saved, {name: expected[name] for name in saved})
            torch.save(run.net.state_dict(), tmp_path / "net.pt")
            saved = torch.load(tmp_path / "net.pt", weights_only=True)
            assert_same_bits(saved, expected)
            assert saved["head.weight"].is_set_to(saved["embedding.weight"])
            assert (tmp_path / "net.pt").stat().st_size < 1.1 * sum(
                t.nbytes for t in saved.values()
            )
        run.step()


@pytest.mark.ranks(1)
def test_a_pickled_model_is_an_ordinary_one(device):
    with running(frozen(), device) as run:
        torch.save(run.net, file := io.BytesIO())
        assert b"lightning_rtx" not in file.getvalue()
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(device)
        assert not any(map(is_offloaded, loaded.parameters()))
        assert loaded.head.weight is loaded.embedding.weight
        assert torch.equal(loaded(run.batch()), run.net(run.batch()))


class ByAddress(nn.Linear):
    """It reads its weight as a Triton kernel would."""

    def forward(self, hidden):
        first = ctypes.c_float.from_address(self.weight[1].data_ptr()).value
        return super().forward(hidden) + first


@pytest.mark.ranks(1)
def test_a_kernel_may_read_a_weight_by_its_address():
    beside_resident(
        lambda run: [run.step(), run.step()], "cpu", make=lambda: Base(linear=ByAddress)
    )


@pytest.mark.ranks(1)
def test_a_save_inside_a_call_of_the_model_holds_every_weight(device, tmp_path):
    """A LightningModule's `training_step` runs inside such a call."""
    with running(frozen(), device) as run:
        path = tmp_path / "net.safetensors"
        with run.net.head.register_forward_hook(lambda *_: save_model(run.net, path)):
            run.net(run.batch())
        saved, expected = load_file(path), run.weights()
        assert len(saved) == len(expected) - 1
        assert_same_bits(saved, {name: expected[name] for name in saved})
