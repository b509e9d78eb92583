"""What the tests must do differently in the oldest environment."""

import re

import lightning as L
import pytest
from packaging.version import Version

_IS_RECENT = Version(L.__version__) >= Version("2.6")

WEIGHTS_ONLY = {"weights_only": True} if _IS_RECENT else {}
"""For `fit` and `load`."""
needs_weight_averaging = pytest.mark.skipif(not _IS_RECENT, reason="needs Lightning 2.6")

_NEED_TORCH_2_10 = {
    "test_a_copy_can_be_scripted",
    "test_a_load_is_not_taken_for_the_update_of_an_average",
    "test_a_part_of_a_half_model_can_be_evaluated_past_the_front_end",
    "test_a_second_run_on_one_accelerator_is_like_a_first_and_frees_it",
    "test_an_average_in_half_precision_does_not_stall",
    "test_errors_of_half_gradients_add_up_slowly",
    "test_it_goes_with_each_other_option",
    "test_o2_exchanges_the_masters",
    "test_o2_saves_the_masters_and_they_load_unrounded",
    "test_slurms_requeue_signal_saves_at_the_steps_end_under_o2_and_sharding",
    "test_the_main_process_may_save_alone",
    "test_the_scale_and_the_counters_are_those_of_a_run_without_failures",
    "test_the_start_line_names_every_option_that_acts",
}
"""These tests have cases with fp32 masters, which older versions of torch cannot have."""


def is_expected_refusal(node_id, error):
    name = node_id.rpartition("::")[2].partition("[")[0]
    is_refused = re.search(r"amp.level=.* needs torch 2.10 or later, and this is", str(error))
    return bool(is_refused) and name in _NEED_TORCH_2_10
