"""PyTorch under ``Run`` and the hooked loop. ``tox -e torch`` runs these."""

import contextlib
import copy
import sys

import numpy
import pytest
from hooked.rig import Loop, lists

import chainer_ext
import harness
import rig

torch = pytest.importorskip("torch")
STEPS = 12


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        self.register_buffer("mean", torch.zeros(3), persistent=False)
        self.calls, self.last, self.device = 0, None, torch.device("cpu")

    def forward(self, x):
        self.calls += 1
        self.mean = (self.mean + x.mean(0)) / 2
        y = self.body(x - self.mean) + (0 if self.last is None else self.last / self.calls)
        self.last = y.detach()
        return y


class Training:
    """It accumulates gradients, and the run freezes a layer and switches another to eval."""

    def __init__(self, dtype=torch.float32, weight_decay=0.0):
        torch.manual_seed(0)
        self.model, self.dtype = Net().to(dtype), dtype
        self.mean = copy.deepcopy(self.model.body[0])
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1, weight_decay=weight_decay)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.noise = torch.Generator().manual_seed(1)

    def objects(self):
        names = "optimizer", "model", "schedule", "noise", "mean"
        return {name: getattr(self, name) for name in names}

    def train(self, step):
        x = (torch.rand(5, 3) + torch.rand(5, 3, generator=self.noise)).to(self.dtype)
        loss = (self.model(x) - self.mean(x)).square().mean()
        loss.backward()
        if step % 2 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
            self.mean.weight.data.lerp_(self.model.body[0].weight.data, 0.5)
        if step == 4:
            self.model.body[1].eval()
        if step == 8:
            self.model.body[3].requires_grad_(False)
        return loss

    def bits(self):
        return [it.double().tolist() for it in self.model.state_dict().values()]


def plain(training, out, after_step, **options):
    with chainer_ext.Run(out, trigger=(3, "iteration"), exit_code=75, **options) as run:
        run.track(**training.objects())
        run.resume()
        while run.iteration < STEPS:
            loss = training.train(run.iteration + 1)
            after_step(run.iteration + 1)
            run.step(loss=loss)


def hooked(training, out, after_step, **options):
    def train(model, x):
        loss = training.train(loop.get_global_step() + 1)
        after_step(loop.get_global_step() + 1)
        return loss

    loop = Loop({"num_steps": STEPS}, num_epochs=9)
    loop.loss = train
    snapshots = chainer_ext.SnapshotHook(loop, out, training.objects(), 3)
    loop.hooks += [snapshots, chainer_ext.CommandsHook(loop, out, **options)]
    snapshots.resume()
    loop.iterate(lists(5))


def launch(loop, out, until=None, **options):
    training = Training(**options)
    with contextlib.suppress(SystemExit):
        loop(training, out, lambda step: step == until and rig.interrupt())
    return training


each_loop = pytest.mark.parametrize("loop", [plain, hooked])


@each_loop
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_and_a_rollback_are_exact_with_no_pickle(tmp_path, caplog, loop, dtype):
    expected = launch(loop, tmp_path / "unbroken", dtype=dtype).bits()
    for until in (1, 5, 9, None):
        resumed = launch(loop, tmp_path / "resumed", until, dtype=dtype)
    assert resumed.bits() == expected
    rig.send(tmp_path / "back", "rollback to iteration 3 at iteration 10")
    assert launch(loop, tmp_path / "back", dtype=dtype).bits() == expected
    assert caplog.text.count("Resumed from") == 3 and "Went back" in caplog.text
    assert rig.warnings(caplog) == []
    with numpy.load(rig.snapshots(tmp_path / "resumed")[STEPS]) as file:
        assert file["model/body/0/weight"].tolist() == expected[0]


@each_loop
def test_an_edited_hyperparameter_wins_but_not_in_a_finished_run(tmp_path, loop):
    launch(loop, tmp_path, 5)
    (group,) = launch(loop, tmp_path, weight_decay=0.5).optimizer.param_groups
    assert (group["weight_decay"], group["lr"]) == (0.5, 0.1 / 8)
    with pytest.raises(chainer_ext.SnapshotError, match=r"nothing would be trained.*weight_decay"):
        launch(loop, tmp_path)


@each_loop
def test_set_reaches_param_groups_and_survives_a_resume(tmp_path, loop):
    rig.send(tmp_path, "set weight_decay=0.25 at iteration 2")
    launch(loop, tmp_path, 5)
    assert launch(loop, tmp_path).optimizer.param_groups[0]["weight_decay"] == 0.25


def test_groups_that_differ_are_set_one_by_one(tmp_path):
    layer = torch.nn.Linear(1, 1)
    groups = [{"params": [layer.weight], "lr": 0.5}, {"params": [layer.bias]}]
    optimizer = torch.optim.SGD(groups, 0.1)
    rig.send(tmp_path, "set lr*=0.5", "set group0.lr*=0.5", "set momentum=0.9")
    with chainer_ext.Run(tmp_path) as run:
        run.track(optimizer=optimizer)
        run.resume()
    assert [(it["lr"], it["momentum"]) for it in optimizer.param_groups] == [
        (0.25, 0.9),
        (0.1, 0.9),
    ]
    assert "set group0.lr=VALUE" in str(rig.responses(tmp_path)[0])


@each_loop
def test_on_nan_sees_a_modules_weights(tmp_path, loop):
    training = Training(torch.bfloat16)

    def spoil(step):
        if step == 5 and training.optimizer.param_groups[0]["weight_decay"] == 0:
            training.model.body[3].bias.data.fill_(torch.nan)

    loop(training, tmp_path, spoil, on_nan=["rollback", "set weight_decay=0.5"])
    assert training.optimizer.param_groups[0]["weight_decay"] == 0.5
    assert all(param.isfinite().all() for param in training.model.parameters())


def test_a_snapshot_with_infinite_batch_statistics_says_so(tmp_path, caplog):
    model = torch.nn.BatchNorm1d(2)
    with chainer_ext.Run(tmp_path) as run:
        run.track(model=model)
        model.running_var.fill_(torch.inf)
        run.step()
    assert "NaN or infinity in model/running_var" in caplog.text


def test_a_tensor_that_the_run_makes_keeps_its_type_and_layout(tmp_path):
    made = torch.rand(2, 3, 4, 5).to(torch.bfloat16, memory_format=torch.channels_last)
    for state in (saved := {}), (loaded := {}):
        with chainer_ext.Run(tmp_path) as run:
            run.track(state=state)
            if not run.resume():
                saved.update(made=made, again=made, weight=torch.nn.Parameter(torch.ones(())))
    assert loaded["made"].equal(made) and loaded["made"] is loaded["again"]
    assert (loaded["made"].dtype, loaded["made"].stride()) == (made.dtype, made.stride())
    assert type(loaded["weight"]) is torch.nn.Parameter and loaded["weight"].shape == ()


def test_a_model_of_another_shape_is_refused(tmp_path):
    def launch(width):
        with chainer_ext.Run(tmp_path) as run:
            run.track(model=torch.nn.Linear(2, width))
            run.resume()

    launch(2)
    with pytest.raises(chainer_ext.SnapshotError, match=r"model/weight is .*\(2, 2\) in the file"):
        launch(3)


def test_a_loader_without_a_position_and_a_lazy_module_are_refused_with_the_fix(tmp_path):
    loader = torch.utils.data.DataLoader(range(4))
    for obj, fix in [
        (loader, "StatefulDataLoader"),
        (iter(loader), "StatefulDataLoader"),
        (torch.nn.LazyLinear(2), "Call the lazy module once"),
    ]:
        with pytest.raises(TypeError, match=fix):
            chainer_ext.Run(tmp_path).track(it=obj)
        with pytest.raises(TypeError, match=fix):
            chainer_ext.SnapshotHook(Loop(), tmp_path, {"it": obj}).resume()


def test_the_manuals_example_runs_and_resumes(tmp_path):
    example = harness.FROZEN.parents[1] / "docs/examples/_pytorch.py"
    for is_resumed in (False, True):
        process = harness.Process([sys.executable, example], tmp_path)
        process.wait(0)
        assert ("Resumed from" in process.output) == is_resumed


def scheduled(out, end, make):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with chainer_ext.Run(out) as run:
        run.track(model=model, optimizer=optimizer)
        run.resume()
        if make == "from the count":
            done = run.iteration - 1
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n), done)
            while run.iteration < end:
                model(torch.rand(3)).backward()
                optimizer.step()
                schedule.step()
                run.step()
        else:
            other = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            while run.iteration < end:
                optimizer.step()
                other.step()
                run.step()
    return model.weight.tolist()


def test_a_scheduler_that_is_made_from_the_count_needs_no_tracking(tmp_path):
    scheduled(tmp_path / "broken", 3, "from the count")
    ends = [scheduled(tmp_path / out, 6, "from the count") for out in ("broken", "unbroken")]
    assert ends[0] == ends[1]


def test_any_other_untracked_scheduler_is_refused(tmp_path):
    scheduled(tmp_path, 3, "afresh")
    with pytest.raises(chainer_ext.SnapshotError, match="variable other"):
        scheduled(tmp_path, 6, "afresh")
