"""Choose the executor and the link for a device and a backend."""

from collections.abc import Callable

import torch

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.executor import Executor
from lightning_rtx._comm.gloo_link import GlooLink
from lightning_rtx._comm.nccl_link import NcclLink
from lightning_rtx._comm.side_stream import SideStream
from lightning_rtx._comm.staged_link import StagedLink
from lightning_rtx._comm.stream_executor import StreamExecutor
from lightning_rtx._comm.thread_executor import ThreadExecutor
from lightning_rtx._errors import ConfigError


def executor_for(
    comm: Communicator, device: torch.device, on_failure: Callable[[], None]
) -> Executor:
    route = device.type, comm.backends.get(device.type)
    if route == ("cpu", "gloo"):
        return ThreadExecutor(GlooLink(comm), on_failure)
    if route == ("cuda", "nccl"):
        return StreamExecutor(NcclLink(comm, device), SideStream(device))
    if route == ("cuda", "gloo"):  # which aborts the process if it is asked to send a CUDA tensor
        link = StagedLink(GlooLink(comm, pinned=True), device)
        return ThreadExecutor(link, on_failure, SideStream(device))
    raise ConfigError(
        f"The ring cannot carry {device.type} tensors over a group with the backends "
        f"{comm.backends}. It carries CPU tensors over gloo, and CUDA tensors over NCCL or gloo."
    )
