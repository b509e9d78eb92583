"""From the ranks' rows to the verdict and the advice, without any clock."""

import pickle
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import lightning_rtx as rtx
from lightning_rtx._report import text
from lightning_rtx._report.advice import advise
from lightning_rtx._report.page import page
from lightning_rtx._report.summary import Counters, Setup, summarise
from lightning_rtx._report.timeline import Row, Timeline, joined

MEGABYTE = 10**6
SETUP = Setup(rtx.RTXConfig(), 0, 2, "cuda", "Net", 40 * MEGABYTE, 100 * MEGABYTE, "bf16-mixed", 2)


def timeline_of(steps):
    timeline = Timeline(len(steps[0]))
    for number, rows in enumerate(steps, 1):
        for rank, row in enumerate(rows):
            timeline.add(rank, row._replace(number=number, samples=8, memory=2**30), 1.0, 0)
    return timeline


def summary_of(steps, sent=10 * MEGABYTE, precision="bf16-mixed", **sections):
    setup = replace(SETUP, config=rtx.RTXConfig(**sections), precision=precision)
    counters = Counters(sent * len(steps), 40 * MEGABYTE * len(steps), 1.0, 0)
    return summarise(setup, timeline_of(steps), len(steps), counters)


def both(**times):
    return [Row(**times)] * 2


SLOW_SECOND = [Row(compute=1, waiting=2.1), Row(compute=3, waiting=0.1)]


@pytest.mark.parametrize(
    ("rows", "split"),
    [
        (both(compute=1, waiting=2), [1, 0, 2, 0, 0]),
        (SLOW_SECOND, [1, 0, 0.1, 2, 0]),
        ([Row(compute=1, waiting=2), Row(compute=1, loader=2)], [1, 2, 0, 0, 0]),
        # The first rank has waited unseen, in DDP's broadcast of buffers.
        ([Row(compute=3), Row(compute=1, loader=2)], [1, 2, 0, 0, 0]),
        (both(compute=1, between=2), [1, 2, 0, 0, 0]),
        ([Row(compute=1, waiting=2), Row(compute=1, between=2)], [1, 0, 0, 2, 0]),
        (both(compute=1, upload=2), [1, 0, 0, 0, 2]),
    ],
)
def test_a_wait_is_owed_to_its_cause(rows, split):
    assert joined(rows).split == pytest.approx(split)


@given(st.lists(st.lists(st.floats(0, 9), min_size=5, max_size=5), min_size=1, max_size=8))
def test_each_ranks_parts_add_up_to_its_step_and_none_is_negative(times):
    step = joined([Row(1, *each) for each in times])
    assert list(map(sum, step.rank_splits)) == pytest.approx(list(map(sum, times)))
    assert min(*step.split, *map(min, step.rank_splits)) >= 0


def test_ranks_that_take_turns_to_be_slow_are_not_taken_for_a_slow_link():
    summary = summary_of([SLOW_SECOND, SLOW_SECOND[::-1]] * 10)
    assert (summary.verdict, summary.slowest_rank) == ("straggler", None)
    assert "by length" in advise(summary).text


def test_the_start_and_a_validation_are_left_out():
    usual = both(compute=1, waiting=0.1)
    summary = summary_of([both(compute=1, waiting=50), *[usual] * 9, both(compute=30), usual])
    assert (summary.verdict, summary.other_steps) == ("compute", 2)
    assert summary.seconds == pytest.approx(1.1)


def test_rows_may_come_late_or_never_and_memory_does_not_grow():
    timeline, sizes = Timeline(2), []
    for number in range(1, 12_801):
        timeline.add(0, Row(number, compute=1), 1.0, 0)
        if number > 3 and number % 2:
            timeline.add(1, Row(number - 3, compute=1), 1.0, 0)
        if number in (3200, 12_800):
            sizes.append(len(pickle.dumps(timeline)))
    assert sizes[1] < 1.05 * sizes[0]
    assert sum(period.sums.steps for period in timeline.periods) == 6398


@pytest.mark.parametrize(("backward", "expected"), [(0, 1.4), (100, 1.144)])
def test_ddp_is_estimated_by_its_buckets(backward, expected):
    """It sends for 0.4 s. A long backward hides all but the last bucket, of 12.7 MB."""
    summary = summary_of([both(compute=1, waiting=0.02, backward=backward)] * 5)
    assert summary.ddp_seconds == pytest.approx(expected, rel=0.02)


LINK = [both(compute=0.1, waiting=0.07)] * 5
INT2 = {"ring": {"compression": "int2"}}


@pytest.mark.parametrize(
    ("steps", "given", "expected"),
    [
        (LINK, {"ring": {"enable": False}}, {"ring": {"enable": True}}),
        (LINK, {"ring": {"compression": "bf16"}}, {"ring": {"compression": "int8"}}),
        ([both(compute=0.1, waiting=0.04)] * 5, {}, {"ring": {"compression": "int4"}}),
        (LINK, {}, INT2),
        (LINK, {"precision": None}, {"ring": {"compression": "int4"}}),
        (LINK, INT2, None),
        (LINK, {"sent": 1000}, None),
        (
            [both(compute=0.01, waiting=0.1)] * 5,
            INT2,
            {"ring": {"compression": "int4"}, "local_steps": {"enable": True}},
        ),
        (
            [SLOW_SECOND] * 5,
            {},
            {"elasticity": {"enabled": True, "global_batch_size": 16, "shares": "auto"}},
        ),
        ([SLOW_SECOND] * 5, {"precision": None}, None),
        (
            [both(compute=1)] * 5,
            {"precision": "32-true"},
            {"amp": {"enable": True, "dtype": "bf16"}},
        ),
        ([both(compute=99)] * 5, {}, {"ring": {"enable": False}}),
        (
            [both(compute=1, upload=1)] * 5,
            {"offload": {"frozen": True, "resident_gib": 0}},
            {"offload": {"frozen": True, "resident_gib": "auto"}},
        ),
    ],
)
def test_the_advice_is_yaml_that_loads(steps, given, expected):
    lines = text.lines(summary_of(steps, **given), "after")
    pasted = yaml.safe_load("\n".join(line for line in lines if line.startswith("    ")))
    assert pasted == expected
    rtx.RTXConfig(**pasted or {})


def test_a_run_without_gain_says_so_and_an_estimate_is_called_one():
    def said(steps, **given):
        return " ".join(text.lines(summary_of(steps, **given), "after"))

    assert "gained nothing" in said([both(compute=99)] * 5)
    assert "gained nothing" in said(LINK, ring={"enable": False})
    assert "gained nothing" not in said(LINK)
    assert "That is an estimate" in said(LINK)


def test_the_page_stands_alone_and_shows_a_name_as_text():
    summary = summary_of([SLOW_SECOND] * 30)
    summary.setup = replace(summary.setup, model="<script>alert(1)</script>{x}$")
    found = page(text.as_data(summary, is_final=True), text.lines(summary, "after"))
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{x}$" in found
    assert found.count("<svg") == 1
    assert not any(sign in found for sign in ("<script", "src=", 'href="http', "<link"))


def test_the_latency_of_a_tiny_all_reduce_is_not_called_the_links_speed():
    large = summary_of([both(compute=1)] * 5)
    tiny = replace(large, setup=replace(SETUP, gradient_bytes=264))
    rates = [
        text.as_data(each, is_final=True)["link_gigabits_per_second"] for each in (large, tiny)
    ]
    assert rates == [0.8, None]
    assert ["Gbit/s" in "".join(text.lines(each, "after")) for each in (large, tiny)] == [
        True,
        False,
    ]
