"""One simulated card: it computes what the CPU does, and raises where a real one could go wrong."""

import copy
import io

import pytest
import torch
from simcard import probes
from torch import nn

from tests.compare import noise

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@pytest.fixture(autouse=True)
def _idle_card():
    yield
    torch.cuda.synchronize()


def on_another_stream():
    return torch.cuda.stream(torch.cuda.Stream())


LAYERS = {
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.GroupNorm(2, 4)),
    "LSTM": lambda: nn.LSTM(8, 6),
    "GRU": lambda: nn.GRU(8, 6),
}


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_cpus_gradients(name):
    def gradients(layer, device):
        output = layer.to(device)(noise(0, 3, 5, 8).to(device))
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        return [parameter.grad.cpu() for parameter in layer.parameters()]

    layer = LAYERS[name]()
    found = gradients(copy.deepcopy(layer), "cuda")
    torch.testing.assert_close(found, gradients(layer, "cpu"), atol=1e-4, rtol=1e-4)


def test_autocast_follows_cudas_lists_and_a_half_product_overflows():
    values = torch.full((2, 2), 300.0, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        product, probabilities = values @ values, values.half().softmax(0)
    assert (product.dtype, probabilities.dtype) == (torch.float16, torch.float32)
    assert product.isinf().all()
    probabilities[0, 0].backward()
    assert values.grad.tolist() == [[0.25, 0], [-0.25, 0]]


def test_a_sparse_gradient_adds_up():
    table = nn.Embedding(3, 1, sparse=True, device="cuda")
    for _ in range(2):
        table(torch.tensor([1, 1, 2], device="cuda")).sum().backward()
    assert table.weight.grad.coalesce().values().tolist() == [[4], [2]]


def test_devices_do_not_mix():
    first, second = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
    for other in (torch.ones(2), second):
        with pytest.raises(RuntimeError, match="on the same device"):
            first + other
    with pytest.raises(TypeError, match="to numpy"):
        first.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2, device=f"cuda:{torch.cuda.device_count()}")
    assert (first + second.to(first.device) + torch.tensor(1)).tolist() == [3, 3]


def test_a_saved_tensor_comes_back_on_its_card():
    torch.save(torch.arange(3, device="cuda:1"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.device.index, loaded.tolist()) == (1, [0, 1, 2])


def test_each_card_has_a_generator_of_its_own():
    torch.manual_seed(3)
    hosts = torch.get_rng_state()
    first, second = torch.rand(4, device="cuda:0"), torch.rand(4, device="cuda:0")
    dropped = nn.functional.dropout(torch.ones(1000, device="cuda:0"), 0.25)
    assert torch.get_rng_state().equal(hosts)
    assert first.tolist() == torch.rand(4, device="cuda:1").tolist() != second.tolist()
    assert first.tolist() != torch.rand(4).tolist()
    assert 700 < dropped.count_nonzero() < 800
    assert dropped.max().item() == pytest.approx(4 / 3)
    with torch.random.fork_rng([0]):
        expected = torch.rand(4, device="cuda:0")
    assert torch.rand(4, device="cuda:0").equal(expected)
    assert torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(3)).equal(
        first
    )
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


def test_memory_is_counted_for_each_card_and_has_a_limit():
    before = [torch.cuda.memory_allocated(card) for card in range(2)]
    held = torch.empty(1000, dtype=torch.uint8, device="cuda:1")
    assert [torch.cuda.memory_allocated(card) for card in range(2)] == [before[0], before[1] + 1024]
    torch.cuda.set_per_process_memory_fraction(0.0, 1)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            held + 1
        torch.ones(1000, device="cuda:0")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 1)
    assert torch.empty(3, device="cuda").isnan().all()
    with probes.pinning() as peak:
        torch.empty(1025, dtype=torch.uint8, pin_memory=True)
    assert peak() == 2048


def test_a_stream_must_wait_for_the_bytes_that_it_uses_and_for_no_others():
    values = torch.zeros(4, 6, device="cuda")
    torch.cuda.synchronize()
    values[:, :3].add_(1)
    written = torch.cuda.current_stream().record_event()
    with on_another_stream():
        values[:, 3:].add_(2)
        with pytest.raises(RuntimeError, match=r"race: aten::sum reads .* aten::add_ writes"):
            values[2].sum()
        written.wait()
        assert values[2].sum() == 9


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_another_stream_still_uses_must_not_be_freed(is_recorded):
    values = torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    with on_another_stream():
        values.add_(1)
        if is_recorded:
            values.record_stream(torch.cuda.current_stream())
    del values
    if is_recorded:
        assert torch.ones(4, device="cuda").sum() == 4
    else:
        with pytest.raises(RuntimeError, match="A wait or record_stream is missing"):
            torch.ones(4, device="cuda")


def test_new_memory_may_still_be_in_use_by_its_stream():
    torch.ones(4, device="cuda")
    values = torch.empty(4, device="cuda")
    with on_another_stream(), pytest.raises(RuntimeError, match="the memory's earlier owner"):
        values.zero_()


def test_pinned_memory_has_a_download_only_once_the_host_has_waited():
    pinned = torch.zeros(4, pin_memory=True).copy_(torch.ones(4, device="cuda"), non_blocking=True)
    uploaded = pinned.to("cuda", non_blocking=True)
    assert pinned.isnan().all()
    torch.cuda.synchronize()
    assert pinned.tolist() == uploaded.tolist() == [1] * 4


def test_the_host_must_not_write_what_is_being_uploaded():
    pinned = torch.zeros(4, pin_memory=True)
    pinned.to("cuda", non_blocking=True)
    pinned[1] = 1
    with pytest.raises(RuntimeError, match="the host has written to pinned memory"):
        torch.cuda.synchronize()


def test_an_event_has_happened_only_once_the_host_has_waited():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    assert not end.query()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) >= 0


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: torch.tensor([1.0], device=x.device), 1),
        (lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True), 0),
        (lambda x: (x * 2).softmax(0)[x.long()], 0),
    ],
)
def test_the_hosts_waits_are_counted_and_can_be_forbidden(action, waits):
    values, before = torch.ones(2, device="cuda"), probes.host_waits()
    action(values)
    assert probes.host_waits() - before == waits
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            [action(values), waits or values.cpu()]
    finally:
        torch.cuda.set_sync_debug_mode("default")
