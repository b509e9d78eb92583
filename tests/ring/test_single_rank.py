import torch

from lightning_rtx._comm import Communicator, RingEngine, SingleRank, TensorReducer
from lightning_rtx._config import RingConfig


def test_without_a_group_each_collective_returns_its_input():
    comm, values = Communicator.of(), torch.tensor([1.0, 2.0])
    comm.learn_hosts(None)
    comm.require_same({"a": 1})
    comm.all_reduce(values)
    comm.broadcast(values)
    comm.barrier()
    assert comm.gather(b"x", comm.comm_device(values.device)) == [b"x"]
    assert comm.all_gather_numbers(values.double(), [3]) == [[1, 2, 3]]
    assert comm.all_gather_object("x") == comm.gather_object("x") == ["x"]
    assert comm.broadcast_object("x", 0) == "x"
    comm.shut_down()
    comm.abort()


def test_a_ring_of_one_rank_needs_no_group():
    ring, values = RingEngine(SingleRank(), RingConfig()), torch.tensor([1.0, 2.0])
    TensorReducer(ring).all_reduce([values])
    assert (values.tolist(), ring.is_closed) == ([1, 2], False)
    ring.close(RuntimeError())
    assert ring.is_closed
