"""Choose the blocks that stay on a card."""

from collections.abc import Iterable, Sequence

import torch

from lightning_rtx._params.frozen.storage import Block, OffloadedStorage

_GROWTH, _MARGIN, _USABLE = 1.1, 1.3, 0.92
"""An input or the memory may grow by the first before we measure again. The second covers that."""


class Residency:
    """Spends a budget of bytes on blocks. With `auto`, it is what a measured step leaves free.

    A larger batch than any before may need that memory. So all blocks leave as soon as an op shows
    one, which is at the first layer, and the step is measured again.
    """

    def __init__(self, device: torch.device) -> None:
        self.blocks: list[Block] = []
        self._device = device
        self._budget, self._is_auto, self._is_measuring = 0, False, False
        self._peak = self._most_allocated = 0
        self._used: dict[Block, None] = {}
        """In the order of their first use."""
        self._chosen_among = 0

    def set_budget(self, nbytes: int | None, blocks: Sequence[Block]) -> None:
        """None stands for `auto`. Until a step has run, all these blocks may be needed."""
        self._is_auto = self._is_measuring = nbytes is None and self._device.type == "cuda"
        self._budget, self._peak, self._used, self._chosen_among = nbytes or 0, 0, {}, 0
        self._choose(blocks)

    def note_block(self, block: Block) -> None:
        self._used[block] = None
        is_watching = self._is_auto and self.blocks
        if is_watching and torch.cuda.memory_allocated(self._device) > self._most_allocated:
            self._measure_again()

    def note_input(self, storages: Iterable[OffloadedStorage], numel: int) -> None:
        for storage in storages:
            if numel > _GROWTH * storage.largest_input and storage.host is not None:
                storage.largest_input = numel
                if self._is_auto and not self._is_measuring:
                    self._measure_again()

    def note_peak(self) -> None:
        """Call this between passes, since the script may reset torch's peak."""
        if self._is_measuring:
            self._peak = max(self._peak, torch.cuda.max_memory_allocated(self._device))

    def after_blocks_left(self) -> None:
        """torch's peak still counts the blocks that have just been freed."""
        if self._is_measuring:
            torch.cuda.reset_peak_memory_stats(self._device)

    def _measure_again(self) -> None:
        self._is_measuring, self._budget = True, 0
        self._choose([])

    def end_step(self) -> None:
        if self._is_measuring:
            self.note_peak()
            self._is_measuring, self._chosen_among = False, 0
            # The optimizer's state has come after the first peak, and is there at the next.
            lasting = torch.cuda.memory_allocated(self._device)
            needed = _MARGIN * self._peak + lasting
            self._budget = max(0, int(_USABLE * _room_on(self._device) - needed))
            self._most_allocated = int(self._budget + _GROWTH * self._peak + lasting)
        if len(self._used) > self._chosen_among:
            self._chosen_among = len(self._used)
            self._choose(list(self._used))

    def _choose(self, blocks: Sequence[Block]) -> None:
        for block in self.blocks:
            block.is_resident = False
        chosen = spread([block.nbytes for block in blocks], self._budget)
        self.blocks = [blocks[index] for index in chosen]
        for block in self.blocks:
            block.is_resident = True


def spread(sizes: Sequence[int], budget: int) -> list[int]:
    """Choose sizes at even distances, so that an upload has several blocks to hide behind."""
    total, seen, spent, chosen = sum(sizes), 0, 0, set()
    for index, size in enumerate(sizes):
        seen += size
        if size and (spent + size) * total <= budget * seen and spent + size <= budget:
            chosen.add(index)
            spent += size
    for index, size in enumerate(sizes):
        if size and index not in chosen and spent + size <= budget:
            chosen.add(index)
            spent += size
    return sorted(chosen)


def _room_on(device: torch.device) -> float:
    """The most that this process can allocate, beside CUDA's context and other processes."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed)
