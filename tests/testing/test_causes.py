import pytest

from lightning_rtx.testing import assert_loss_parity, compare_losses
from tests.testing import models

SIZES = {"global_batch_size": 16, "steps": 6}


def compare(model, **arguments):
    return compare_losses(model, model.data, **SIZES | arguments)


def codes(report):
    return [cause.code for cause in report.causes]


@pytest.mark.slow
@pytest.mark.parametrize("find_unused_parameters", [False, True])
@pytest.mark.parametrize("model", [models.Convolutional, models.Transformer, models.Sparse])
def test_a_sound_model_has_no_cause(model, find_unused_parameters):
    report = compare(model, find_unused_parameters=find_unused_parameters, delta=5e-3)
    assert (report.first_divergent_step, report.causes) == (None, [])
    assert "cause" not in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "code", "evidence"),
    [
        (models.Normalised, "batchnorm", "'between'"),
        (models.Dropping, "randomness", "active in 'between'"),
        (models.Noisy, "randomness", "seeds give"),
        (models.Manual, "randomness", "seeds give"),
        (models.Summed, "summed_loss", "is a sum"),
        (models.Uncounted, "unequal_token_counts", "with no num_items"),
        (models.Miscounted, "unequal_token_counts", "num_items makes that 50.0%"),
        (models.ScaledRate, "learning_rate", "0.1 on one rank and 0.2 on 2"),
        (models.SeededByWorld, "initial_weights", "'conv.weight'"),
        (models.Overflowing, "skipped_step", "Step 2 was skipped on 2 ranks"),
    ],
)
def test_each_fault_gets_its_cause_and_no_other(model, code, evidence):
    report = compare(model, delta=3e-3)
    assert codes(report) == [code]
    apart = [abs(one - many) > 3e-3 for one, many in zip(report.single, report.multi, strict=True)]
    assert report.first_divergent_step == apart.index(True)
    assert evidence in report.causes[0].evidence
    assert " ".join(report.causes[0].fix.split()[:5]) in str(report)


def test_the_share_of_the_tokens_is_the_true_one():
    counts = (models.TEXT.tensors[1][:4] != models.IGNORED).sum(1)
    report = compare(models.Uncounted, global_batch_size=4, steps=1)
    assert f"holds {counts[:2].sum() / counts.sum():.1%}" in report.causes[0].evidence


def test_compression_is_told_by_a_rerun(tmp_path):
    report = compare(models.Convolutional, config={"ring": {"compression": "int4"}})
    assert codes(report) == ["compression"]
    curves = report.plot(tmp_path / "losses.png").axes[0].lines
    assert [list(line.get_ydata()) for line in curves] == [report.single, report.multi]
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_local_steps_are_told_by_a_rerun():
    config = {"local_steps": {"enable": True}, "ring": {"compression": "none"}}
    assert codes(compare(models.Convolutional, config=config)) == ["local_steps"]


def test_several_faults_are_all_found():
    report = compare(models.Everything, world_size=4, accumulate_grad_batches=2)
    assert sorted(codes(report)) == ["batchnorm", "learning_rate", "randomness", "summed_loss"]


@pytest.mark.parametrize(
    ("model", "parameter", "config"),
    [
        (models.Contrastive, "conv.weight", {}),
        (models.WrongGradient, "head.weight", {"sharding": {"enable": True}}),
    ],
)
def test_an_unknown_fault_is_not_given_a_cause(model, parameter, config):
    with pytest.raises(AssertionError, match=f"No known cause was found.* '{parameter}'") as found:
        assert_loss_parity(model, model.data, config=config, **SIZES)
    report = found.value.args[0]
    assert (report.causes, report.first_differing_parameter) == ([], parameter)
