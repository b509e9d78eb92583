"""The list of codecs, and what happens to a codec that has no compiled kernels."""

from typing import get_args
from unittest import mock

import pytest

import lightning_rtx as rtx
from lightning_rtx._comm.codecs.formats import CODECS, Int8Codec
from lightning_rtx._config import RingConfig
from tests.compare import assert_same_on_all_ranks, error, noise, true_mean


def test_the_config_offers_every_codec():
    assert set(get_args(RingConfig.model_fields["compression"].annotation)) == {"auto", *CODECS}


def test_a_codecs_number_is_its_place_in_the_kernels_tables():
    assert [codec.number for codec in CODECS.values()] == list(range(len(CODECS)))


@pytest.mark.ranks(2)
def test_a_codec_without_kernels_runs_in_plain_torch_after_a_warning(rank):
    coarse = Int8Codec("int6", number=len(CODECS), bits=8, levels=31, tolerance=0.04)
    values = noise(rank, 300, 260)
    with (
        mock.patch.dict(CODECS, int8=coarse),
        rtx.Ring(compression="int8") as ring,
        pytest.warns(UserWarning, match="The Numba kernels do not implement int6"),
    ):
        ring.all_reduce(values)
    assert 0.02 < error(values, true_mean(lambda r: noise(r, 300, 260))) < 0.08
    assert_same_on_all_ranks([values])
