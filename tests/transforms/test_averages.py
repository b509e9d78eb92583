"""A moving average of half weights keeps its small updates, or the run says that it cannot."""

import copy
import warnings

import lightning as L
import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, error, noise
from tests.harness import assert_close
from tests.release.jobs import make_fabric, make_trainer

pytestmark = pytest.mark.ranks(2)
RATE, STEPS = 0.001, 24


def half(level="o2", stage=0, **fields):
    amp = {"enable": True, "dtype": "bf16", "level": level, **fields}
    sharding = {"enable": bool(stage), "stage": stage or 1}
    return {"ring": {"compression": "none"}, "amp": amp, "sharding": sharding}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def exactly(module):
    return torch.cat([p.float().detach().double().flatten().cpu() for p in module.parameters()])


def each(update):
    return lambda teacher, student: list(map(update, teacher.parameters(), student.parameters()))


def assign(t, s):
    t.data = t.data * (1 - RATE) + s.data * RATE


def scale_and_add(t, s):
    t *= 1 - RATE
    t += RATE * s


def over_lists(teacher, student):
    torch._foreach_mul_(list(teacher.parameters()), 1 - RATE)
    torch._foreach_add_(list(teacher.parameters()), list(student.parameters()), alpha=RATE)


def through_state_dicts(teacher, student):
    for t, s in zip(teacher.state_dict().values(), student.state_dict().values(), strict=True):
        t.copy_((1 - RATE) * t + RATE * s)


UPDATES = {
    "lerp_": each(lambda t, s: t.lerp_(s, RATE)),
    "data": each(lambda t, s: t.data.mul_(1 - RATE).add_(s.data, alpha=RATE)),
    "difference": each(lambda t, s: t.detach().sub_(RATE * (t - s))),
    "float": each(lambda t, s: t.copy_(t.float().lerp(s.float(), RATE))),
    "out": each(lambda t, s: torch.lerp(t, s, RATE, out=t)),
    "assignment": each(assign),
    "operators": each(scale_and_add),
    "foreach": over_lists,
    "state_dict": through_state_dicts,
}


class Distilled(L.LightningModule):
    """Keeps the same average in float64 beside its teacher."""

    def __init__(self, update):
        super().__init__()
        self.net, self.teacher = network(), network(1).requires_grad_(False)
        self.update, self.start = update, exactly(self.teacher)
        self.expected = self.start.clone()

    def training_step(self, batch):
        return (self.net(batch) - self.teacher(batch) - 1).float().square().mean()

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.expected.lerp_(exactly(self.net), RATE)
        UPDATES[self.update](self.teacher, self.net)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def fit(device, module, config, action="error", **kwargs):
    trainer = make_trainer(config, device, max_epochs=1, use_distributed_sampler=False, **kwargs)
    loader = torch.utils.data.DataLoader(noise(torch.distributed.get_rank(), 4 * STEPS, 8), 4)
    with warnings.catch_warnings():
        warnings.filterwarnings(action, module="lightning_rtx")
        trainer.fit(module, loader)
    return trainer


@pytest.mark.parametrize(
    ("update", "stage"),
    [
        *((name, 0) for name in UPDATES),
        ("lerp_", 1),
        ("assignment", 1),
        ("lerp_", 2),
        ("foreach", 2),
    ],
)
def test_a_teacher_follows_its_student_under_o2_and_is_saved_unrounded(device, update, stage):
    trainer = fit(device, module := Distilled(update), half(stage=stage))
    saved = trainer.strategy.lightning_module_state_dict()
    found = torch.cat(
        [v.double().flatten().cpu() for k, v in saved.items() if k.startswith("teacher")]
    )
    assert error(found - module.start, module.expected - module.start) < 0.01
    assert {(type(p), p.dtype) for p in module.parameters()} == {(nn.Parameter, torch.bfloat16)}
    assert_same_on_all_ranks(module.teacher.parameters())


@pytest.mark.parametrize("name", ["WeightAveraging", "EMAWeightAveraging"])
def test_lightnings_weight_averaging_is_that_of_o1(device, name):
    def averaged(level):
        module, fields = Distilled("lerp_"), {"decay": 1 - RATE} if "EMA" in name else {}
        start, callback = exactly(module.net), getattr(L.pytorch.callbacks, name)(**fields)
        fit(device, module, half(level), callbacks=[callback])
        saved = {"state_dict": {}}
        callback.on_save_checkpoint(module.trainer, module, saved)
        found = [v.flatten().cpu() for k, v in saved["state_dict"].items() if k.startswith("net.")]
        return torch.cat(found) - start

    assert error(averaged("o2"), averaged("o1")) < 0.1


def train(model, optimizer, fabric, after_step, steps=STEPS):
    for step in range(steps):
        fabric.backward((model(noise(step, 4, 8).to(fabric.device)) - 1).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            after_step()


def prepared(device, config, net, lr=0.02):
    fabric = make_fabric(config, device)
    return *fabric.setup(net, torch.optim.SGD(net.parameters(), lr)), fabric


@pytest.mark.parametrize("level", ["o2", "o3"])
@pytest.mark.parametrize("kind", ["multi_avg_fn", "avg_fn", "deepcopy", "setup"])
def test_an_average_outside_the_model_follows_it(device, level, kind):
    run = prepared(device, half(level), net := network())
    if kind == "deepcopy":
        average = copy.deepcopy(net)
    elif kind == "setup":
        run[2].setup_module(average := network().bfloat16().float())
    else:
        function = getattr(swa_utils, f"get_ema_{kind}")(1 - RATE)
        average = swa_utils.AveragedModel(net, **{kind: function})
        average.update_parameters(net)
    start = exactly(average)
    expected = start.clone()

    def update():
        expected.lerp_(exactly(net), RATE)
        average.update_parameters(net) if "avg" in kind else UPDATES["lerp_"](average, net)

    train(*run, update)
    for twin in (average, copy.deepcopy(average)):
        assert error(exactly(twin) - start, expected - start) < 0.01
    assert average(noise(0, 4, 8).to(device).bfloat16()).dtype == torch.bfloat16


def test_a_teacher_loads_unrounded_and_takes_any_other_edit(device):
    model, _, fabric = prepared(device, half(), module := Distilled("lerp_"))
    saved = {name: value + 1e-4 for name, value in Distilled("lerp_").state_dict().items()}
    model.load_state_dict(saved)
    module.teacher[0].weight.data[0] = 5
    saved["teacher.0.weight"][0] = 5
    assert_close(fabric.strategy.get_module_state_dict(model), saved, 0)


def test_a_frozen_layer_runs_in_a_compiled_graph_and_can_be_unfrozen(device):
    class Layer(nn.Linear):
        def forward(self, inputs):
            hidden = inputs.to(self.weight.dtype).view(-1, self.weight.shape[1])
            return super().forward(hidden @ self.weight.t() * self.bias) + self.bias

    def run(config):
        torch.manual_seed(0)
        net = nn.Sequential(Layer(8, 8).requires_grad_(False), nn.Linear(8, 8))
        model, optimizer, fabric = prepared(device, config, net, 1e-4)
        start = exactly(net[0])
        inputs = noise(0, 4, 8).to(net[0].weight)
        compiled = torch.compile(net[0], backend="aot_eager", fullgraph=True)
        assert compiled(inputs).equal(net[0](inputs))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the layer that DDP does not know
            train(model, optimizer, fabric, lambda: net.requires_grad_(True), steps=4)
        saved = fabric.strategy.get_module_state_dict(model)
        assert type(net[0].weight) is nn.Parameter
        return torch.cat([saved["0.weight"].flatten(), saved["0.bias"]]).cpu() - start

    assert error(run(half()), run(half("o1"))) < 0.05


def test_a_weight_of_any_shape_gets_a_master_once_the_script_changes_it():
    net, start = network(), noise(0, 5, 3)
    net.codebook = nn.Parameter(start.clone(), requires_grad=False)
    factors = iter([0.5, 0.5, *[0.9999] * 100])  # of which the later round away in a half type
    train(*prepared("cpu", half(), net), lambda: net.codebook.data.mul_(next(factors)), steps=102)
    assert (net.codebook.float() / start).mean().item() == pytest.approx(0.25 * 0.99, rel=2e-3)


def test_a_sharded_teacher_is_refused():
    module = Distilled("lerp_")
    module.on_train_batch_end = torch.no_grad()(
        lambda *_: UPDATES["lerp_"](module.teacher, module.net)
    )
    with pytest.raises(rtx.ConfigError, match=r"keeps updating 'teacher.* would stall"):
        fit("cpu", module, half(stage=3))


def test_a_sharded_reference_model_that_never_changes_is_not():
    module = Distilled("lerp_")
    module.on_train_batch_end = lambda *_: None
    fit("cpu", module, half(stage=3))


def test_a_sharded_model_with_frozen_blocks_is_not_taken_for_a_teacher():
    net = nn.Sequential(*(nn.Linear(8, 8).requires_grad_(index > 1) for index in range(4)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_rtx")
        train(*prepared("cpu", half(stage=2), net), lambda: None, steps=4)


def test_o3_warns_where_most_updates_round_away():
    with pytest.warns(match="Most weights have stopped moving"):
        train(*prepared("cpu", half("o3"), network(), 1e-6), lambda: None, steps=64)


def test_a_long_accumulation_in_bf16_gives_a_warning():
    model, optimizer, fabric = prepared("cpu", half(), network())
    with pytest.warns(match="over 32 micro-batches"):  # noqa: PT031
        for index in range(33):
            with fabric.no_backward_sync(model, index < 32):
                fabric.backward(model(noise(index, 4, 8)).sum())
        optimizer.step()
