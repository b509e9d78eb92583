"""Stand in for the launch of the package's Triton kernel. Only this module knows the package.

The package still prepares its tables and its arguments. The launch then notes what the kernel
would read and write, and runs the CPU's kernel on that memory. Python imports this module as it
starts, so torch and the package are imported only where they are used.
"""

import functools
import sys

MODULE = "lightning_rtx._comm.codecs.cuda_kernels"


def import_module(execute, module):
    """Execute the kernel's module without Triton, and replace its entry point."""
    from unittest import mock

    triton = mock.MagicMock()
    stand_ins = {"triton": triton, "triton.language": triton.language}
    real = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    try:
        execute(module)
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(real)
    module.run = _Kernel()


class _Kernel:
    def __getitem__(self, grid):
        return functools.partial(_launch, *grid)


def _launch(programs, table, data, source, target, residuals, _limit, *numbers, **_options):
    import torch

    from lightning_rtx._comm.codecs.feedback import Feedback
    from lightning_rtx._comm.codecs.wire import Mix, Op
    from simcard.timing import CALL_LAUNCHES

    *mix, read, of_error, op, _codec, has_feedback = numbers
    op, card = Op(op), torch.device("cuda", torch.cuda.current_device())
    if others := {each.device for each in (table, data, source, target, residuals)} - {card}:
        raise ValueError(f"A Triton kernel on {card} cannot reach a tensor on {others.pop()}.")
    if data.dtype == torch.int16:  # which is how bf16 travels
        data = data.view(torch.bfloat16)
    on_host, access = torch.ops.simcard.on_host, torch.ops.simcard.access
    name = f"the kernel's {op.name}"
    access(table, False, name)
    tiles, wire_bytes, kernel = _bound(
        tuple(map(tuple, on_host(table).tolist()[:programs])), data.dtype
    )
    for offset, stride, rows, cols in tiles:
        values = data.as_strided((rows, cols), (stride, 1), data.storage_offset() + offset)
        access(values, op >= Op.FINISH, name)
        if has_feedback:
            access(residuals.as_strided((rows, cols), (stride, 1), offset), True, name)
    if op != Op.ENCODE:
        access(source, False, name)
    if op not in (Op.DECODE, Op.SUM):
        access(target, True, name)
    mix, feedback = Mix(*mix), None
    passes = (op != Op.DECODE) + (op >= Op.FINISH) + has_feedback
    copies = mix.peers * ((op != Op.ENCODE) + (op <= Op.FINISH))
    moved = passes * data.itemsize * sum(rows * cols for *_, rows, cols in tiles)
    torch.ops.simcard.time_kernel(card, moved + copies * wire_bytes, CALL_LAUNCHES)
    if torch.ops.simcard.is_hollow(data):
        return
    if has_feedback:
        write = of_error / Feedback(residuals, read, 1.0).of_error(op, mix)
        feedback = Feedback(on_host(residuals), read, write)
    kernel(op, mix, on_host(data), on_host(source), on_host(target), feedback)


@functools.lru_cache(maxsize=256)
def _bound(table, dtype):
    """Give the blocks of the gradients that a table names, its bytes, and the CPU's kernel."""
    import torch

    from lightning_rtx._comm.codecs.cpu_kernels import NumbaKernels
    from lightning_rtx._comm.codecs.formats import CODECS
    from lightning_rtx._comm.codecs.wire import Message, Tile

    codecs = {codec.number: codec for codec in CODECS.values()}
    tiles = tuple(Tile(*row[:4], codecs[row[4]]) for row in table)
    positions = tuple(row[5] for row in table)
    nbytes = max(
        at + tile.nbytes(dtype.itemsize) for at, tile in zip(positions, tiles, strict=True)
    )
    message = Message(tiles, positions, nbytes, raw_nbytes=0)
    return _joined(tiles), nbytes, NumbaKernels().bind(message, dtype, torch.device("cpu"))


def _joined(tiles):
    """Join tiles that lie side by side, and then those that lie one below another."""
    strips = []
    for offset, stride, rows, cols, _ in sorted(tiles, key=lambda tile: tile.offset):
        last = strips[-1] if strips else None
        if last and (last[0] + last[3], last[1], last[2]) == (offset, stride, rows):
            last[3] += cols
        else:
            strips.append([offset, stride, rows, cols])
    blocks = []
    for offset, stride, rows, cols in strips:
        last = blocks[-1] if blocks else None
        if last and (last[0] + last[1] * last[2], last[1], last[3]) == (offset, stride, cols):
            last[2] += rows
        else:
            blocks.append([offset, stride, rows, cols])
    return blocks
