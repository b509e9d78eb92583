"""Any order of backward, zeroing, clipping and steps gives what float64 arithmetic gives.

All ranks run the same machine from the same seed, so they draw the same calls.
"""

import warnings
from dataclasses import dataclass, field

import pytest
import torch
from accelerate.utils import DistributedDataParallelKwargs
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from tests.harness import accelerator_for, exact

SIZE, RATE, MOST_RANKS = 3, 0.5, 2
GROUPS = {1: [(0, 1)], 2: [(0,), (1,)]}
"""For each number of optimizers, the parameters that each one has."""

per_rank = lambda values: st.lists(values, min_size=MOST_RANKS, max_size=MOST_RANKS)  # noqa: E731
counts = per_rank(st.sampled_from([1, 3, 40, 700]))
optimizers = st.integers(0, 1)


class Linear(nn.Module):
    """Its loss has the given gradients. With `overflows`, the loss is finite and they are not."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(SIZE) for _ in range(2))

    def forward(self, gradients, overflows):
        loss = sum((self.weights[index] * values).sum() for index, values in gradients.items())
        for weight in (self.weights[index] for index in gradients if overflows):
            loss = loss + (weight - weight.detach()).sqrt().sum()
        return loss


@dataclass
class Sums:
    """One optimizer's passes since it was zeroed, over all ranks."""

    gradient: torch.Tensor = field(default_factory=lambda: torch.zeros(2, SIZE).double())
    weight: float = 0
    passes: int = 0
    is_spoiled: bool = False


class Machine(RuleBasedStateMachine):
    def __init__(self, accelerator, count):
        super().__init__()
        accelerator.free_memory()
        accelerator.scaler.set_scale(1024)
        self.accelerator, self.groups, self.net = accelerator, GROUPS[count], Linear()
        made = [torch.optim.SGD([self.net.weights[i] for i in g], RATE) for g in self.groups]
        self.model, *self.optimizers = accelerator.prepare(self.net, *made)
        self.ranks, self.rank = accelerator.num_processes, accelerator.process_index
        self.sums = [Sums() for _ in self.groups]
        self.expected = torch.zeros(2, SIZE).double()
        self.random = torch.Generator().manual_seed(0)

    @initialize(is_weighted=st.booleans())
    def choose(self, is_weighted):
        self.is_weighted = is_weighted

    def factor(self, sums):
        """With counts, a weighted mean. Without, a sum in which None counts as an average pass."""
        return (1 if self.is_weighted else sums.passes / self.ranks) / (sums.weight or 1)

    def run_backward(self, reached, counts, *, overflows=None, is_none=(False, False)):
        gradients = torch.rand(self.ranks, 2, SIZE, generator=self.random) + 0.5
        mine = {index: gradients[self.rank, index] for index in reached}
        loss = None if is_none[self.rank] else self.model(mine, overflows == self.rank)
        stated = {"num_items": counts[self.rank]} if self.is_weighted else {}
        self.accelerator.backward(loss, **stated)
        for group, sums in zip(self.groups, self.sums, strict=True):
            for rank in range(self.ranks) if set(group) & set(reached) else ():
                weight = 0 if is_none[rank] else counts[rank] if self.is_weighted else 1
                for index in set(group) & set(reached):
                    sums.gradient[index] += weight * gradients[rank, index].double()
                sums.weight, sums.passes = sums.weight + weight, sums.passes + 1
                sums.is_spoiled |= overflows == rank

    @rule(reached=st.sampled_from([(0, 1), (0,), (1,)]), counts=counts)
    def backward(self, reached, counts):
        self.run_backward(reached, counts)

    @rule(reached=st.sampled_from([(0, 1), (0,)]), counts=counts, rank=st.integers(0, 1))
    def overflow(self, reached, counts, rank):
        self.run_backward(reached, counts, overflows=rank % self.ranks)

    # Without counts, a None cannot say which of two optimizers it stands in for.
    @precondition(lambda self: self.is_weighted or len(self.groups) == 1)
    @rule(counts=counts, is_none=per_rank(st.booleans()))
    def none(self, counts, is_none):
        self.run_backward((0, 1), counts, is_none=is_none)

    @rule(
        which=optimizers,
        how=st.sampled_from(["optimizer", "optimizer in place", "None", "in place"]),
    )
    def zero(self, which, how):
        which %= len(self.groups)
        if how.startswith("optimizer"):
            self.optimizers[which].zero_grad(set_to_none=how == "optimizer")
        for weight in (self.net.weights[index] for index in self.groups[which]):
            if how == "None":
                weight.grad = None
            elif how == "in place" and weight.grad is not None:
                weight.grad.zero_()
        self.sums[which] = Sums()

    @rule(which=optimizers, limit=st.sampled_from([0.1, 100.0]))
    def clip(self, which, limit):
        which %= len(self.groups)
        sums, weights = self.sums[which], [self.net.weights[i] for i in self.groups[which]]
        norm = self.accelerator.clip_grad_norm_(weights, limit)
        if sums.weight and not sums.is_spoiled:
            expected = (sums.gradient * self.factor(sums)).norm().item()
            assert norm.item() == pytest.approx(expected, rel=1e-4)
            sums.gradient *= min(1, limit / (expected + 1e-6))

    @rule(which=optimizers, set_to_none=st.booleans())
    def step(self, which, set_to_none):
        which %= len(self.groups)
        sums, optimizer = self.sums[which], self.optimizers[which]
        optimizer.step()
        if sums.weight:
            assert self.accelerator.scaler.last_step_skipped == sums.is_spoiled
        if not sums.is_spoiled:
            self.expected -= RATE * sums.gradient * self.factor(sums)
        optimizer.zero_grad(set_to_none=set_to_none)
        self.sums[which] = Sums()

    @invariant()
    def the_weights_are_right(self):
        found = torch.stack(list(self.net.weights)).detach().double()
        torch.testing.assert_close(found, self.expected, rtol=1e-4, atol=1e-6)

    @precondition(lambda self: not self.accelerator.scaler.is_enabled())
    @invariant()
    def outside_fp16_the_visible_gradients_are_the_true_ones(self):
        for group, sums in zip(self.groups, self.sums, strict=True):
            for index in group if sums.weight and not sums.is_spoiled else ():
                found = self.net.weights[index].grad
                found = torch.zeros(SIZE) if found is None else found
                expected = sums.gradient[index] * self.factor(sums)
                torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("count", GROUPS, ids=["one optimizer", "two optimizers"])
@pytest.mark.parametrize("is_fp16", [False, True], ids=["fp32", "fp16"])
def test_any_sequence_of_calls_gives_the_float64_result(count, is_fp16, world_size):
    amp = {"enable": is_fp16, "max_consecutive_skips": 10**6, "decr_every_n_nan_or_inf": 1}
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    config = exact(amp=amp | {"incr_every_n_steps": 2, "max_loss_scaling": 2.0**16})
    how = settings(
        max_examples=25,
        stateful_step_count=20,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        # One rank's shrinking would part ways with the other's.
        phases=[Phase.generate] + [Phase.shrink] * (world_size == 1),
    )
    with (
        accelerator_for(config, kwargs_handlers=handlers) as accelerator,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", module="lightning_rtx")
        run_state_machine_as_test(seed(0)(lambda: Machine(accelerator, count)), settings=how)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("first", ["an empty pass", "a pass that is zeroed and then clipped"])
def test_a_pass_that_was_zeroed_no_longer_counts(first, is_weighted):
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    with accelerator_for(exact(), kwargs_handlers=handlers) as accelerator:
        (machine := Machine(accelerator, 1)).choose(is_weighted)
        machine.run_backward((0, 1), [3, 40], is_none=[first == "an empty pass"] * 2)
        machine.zero(0, "optimizer" if first == "an empty pass" else "in place")
        machine.clip(0, 0.1)
        machine.backward((0, 1), [1, 3])
        machine.step(0, set_to_none=True)
        machine.the_weights_are_right()
