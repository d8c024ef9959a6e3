"""A plain loop resumes exactly, or is refused for a variable that it has not tracked."""

import contextlib
import runpy
import textwrap

import pytest

import rig
from chainer_ext import SnapshotError

SCRIPT = """
import collections, itertools, time
import chainer, numpy
import chainer_ext, rig
numpy.random.seed(0)
model = rig.model()
optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model)
data = rig.examples()
batches = chainer.iterators.SerialIterator(data, 4)
state = {{"n": 0}}

def train(scale=1, batch=None, optimizer=optimizer):
    x, t = chainer.dataset.concat_examples(batch or next(batches))
    optimizer.update(model, x * numpy.float32(scale) + numpy.float32(numpy.random.rand()), t)
    if STEPS() == STOP:
        rig.interrupt()
    return float(model.loss.array)

class Pool:
    def __init__(self):
        self.seen = 0
    def query(self):
        self.seen += 1
        return self.seen
    def reset(self):
        self.seen = 0

def in_order():
    while True:
        for at in range(0, 20, 4):
            yield data[at : at + 4]

{start}
{before}
{indent}with chainer_ext.Run(OUT, trigger=(2, "iteration")) as run:
{indent}    global_run.append(run)
{indent}    run.track(model=model, optimizer=optimizer, batches=batches, state=state)
{indent}    resumed = run.resume(accept_changes=ACCEPT)
{after}
{end}
"""
WHILE = "while run.iteration < 12:"


def loop(*lines, header=WHILE):
    return "\n    ".join([header, *lines, "run.step()"])


def in_turn(names):
    """Leave every other case to the long tests."""
    return [pytest.param(it, marks=[pytest.mark.long] * (n % 2)) for n, it in enumerate(names)]


@pytest.fixture(params=["in a function", pytest.param("in a module", marks=pytest.mark.long)])
def launch(request, tmp_path):
    """Return a function that runs a script to its end, or to a signal after a step."""

    def call(before, after, out="out", stop=None, accept=False):
        indent = "    " * (request.param == "in a function")
        script = tmp_path / "script.py"
        script.write_text(
            SCRIPT.format(
                start="def main():" if indent else "",
                before=textwrap.indent(before, indent),
                after=textwrap.indent(after, indent + "    "),
                end="main()" if indent else "",
                indent=indent,
            )
        )
        runs = []
        given = {"OUT": tmp_path / out, "STOP": stop, "ACCEPT": accept, "global_run": runs}
        given["STEPS"] = lambda: runs[0].iteration + 1
        with contextlib.suppress(InterruptedError):
            variables = runpy.run_path(str(script), given)
            return rig.weights(variables["model"]), runs[0].iteration

    return call


LOST = {
    "scale": ("scale = 1.0", loop("train(scale)", "scale *= 0.9")),
    "set later": ("", "scale = 1\n" + loop("train(scale)", "if run.iteration == 2: scale = 2")),
    "best": (
        "best = 9",
        loop("loss = train()", "if loss < best: best = loss", "else: optimizer.lr /= 2"),
    ),
    "n": ("n = 0", loop("train()", "n += 1", header="while n < 12:")),
    "losses": (
        "losses = []",
        loop("losses.append(train())", "optimizer.lr = 1 / (9 + sum(losses))"),
    ),
    "counts": ("counts = {'n': 0}", loop("counts['n'] += 1", "train(counts['n'])")),
    "order": ("order = numpy.arange(9)", loop("numpy.random.shuffle(order)", "train(order[0])")),
    "pool": ("pool = Pool()", loop("scale = pool.query()", "train(scale)")),
    "own": ("own = lambda r=numpy.random.RandomState(0): r.rand()", loop("train(own())")),
    "stream": ("", "stream = in_order()\n" + loop("train(1, next(stream))")),
    "other": ("other = chainer.iterators.SerialIterator(data, 3)", loop("train(1, next(other))")),
    "adam": (
        "adam = chainer.optimizers.Adam().setup(rig.model())",
        loop("adam.update(adam.target, *data._datasets)", "train(adam.target.loss.array)"),
    ),
    "noise": (
        "class Agent:\n    def learn(self, noise):\n"
        "        self.optimizer.update(model, data._datasets[0] * noise, data._datasets[1])\n"
        "        train()\nagent, noise = Agent(), 1.0\nagent.optimizer = optimizer",
        loop("agent.learn(noise)", "noise *= 0.9"),
    ),
    "self.n": (
        "class Job:\n    n = 0\n    def one(self):\n        self.n += 1\n        train(self.n)\n"
        f"    def fit(self, run):\n        {WHILE}\n            self.one()\n            run.step()",
        "Job().fit(run)",
    ),
    "WARM": (
        "global WARM\nWARM = 0\ndef one():\n    global WARM\n    WARM += 1\n    train(WARM)",
        loop("one()"),
    ),
    "teacher": (
        "teacher = model.copy('copy')",
        loop(
            "train(teacher(*data._datasets).array)",
            "if run.iteration % 5 == 0: teacher.copyparams(model)",
        ),
    ),
    "kept": (
        "kept = None",
        loop("train()", "if run.iteration == 3: kept = model.copy('copy')")
        + "\nif kept: model.copyparams(kept)",
    ),
    "lines": ("lines = open(__file__)", loop("train(len(lines.readline()))")),
    "labels": (
        "labels = {}",
        loop(
            "i = run.iteration % 4",
            "if i not in labels: labels[i] = model(*data._datasets).array",
            "train(labels[i])",
        ),
    ),
    "job.n": (
        "class Job:\n    def rate(self):\n        self.n += 1\n        return 1 / self.n\n"
        "    def one(self):\n        self.optimizer.lr = self.rate()\n        train()\n"
        "job = Job()\njob.n, job.optimizer = 0, optimizer",
        loop("job.one()"),
    ),
    "level": (
        "state['first'] = 1",
        "level = state['first']\n" + loop("level /= 2", "train(level)"),
    ),
    "env": (
        "env = Pool()\nenv.noise = numpy.random.RandomState(0)",
        loop("env.reset()", "train(env.noise.rand())"),
    ),
    "rate": (
        "rate = 1",
        loop("rate *= 0.9", "train()", header="while run.iteration < 4:")
        + "\n"
        + loop("rate *= 0.9", "train(rate)"),
    ),
    "for j": (
        "import tqdm",
        "bar = tqdm.trange(12, disable=True)\n" + loop("train()", header="for j in bar:"),
    ),
    "`optimizer.lr /= 2": (
        "",
        loop("train()", header="while run.iteration < 4:")
        + "\noptimizer.lr /= 2\n"
        + loop("train()"),
    ),
    "`batches.reset": (
        "",
        f"{WHILE}\n    batches.reset()\n    while batches.epoch < 1:\n"
        "        train()\n        run.step()",
    ),
    "`order = numpy": (
        "",
        f"{WHILE}\n    order = numpy.random.permutation(4)\n"
        "    for k in range(run.iteration % 4, 4):\n        train(order[k])\n        run.step()",
    ),
    "for i": ("", loop("train()", header="for i in range(12):")),
    "for batch": (
        "parts = [data[:4], data[4:8], data[8:12], data[12:]]",
        f"{WHILE}\n    for batch in parts:\n        train(1, batch)\n        run.step()",
    ),
    "in a callee": (
        "def epoch(run):\n    for k in range(4):\n        train(k)\n        run.step()",
        f"{WHILE}\n    epoch(run)",
    ),
    "done": (
        "",
        f"{WHILE}\n    t, done = 0, False\n    while not done:\n        t += 1\n"
        "        train(t)\n        done = t == 4\n        run.step()",
    ),
}
NAMES = {"set later": "scale", "own": "0", "in a callee": "for k", "done": "(done|t)"}


@pytest.mark.parametrize("name", in_turn(LOST))
def test_what_the_training_depends_on_is_refused(launch, caplog, name):
    expected = launch(*LOST[name], "unbroken")
    assert "track" in caplog.text or "run.iteration" in caplog.text
    launch(*LOST[name], stop=7)
    with pytest.raises(
        SnapshotError, match=f"(variable |position in `|place after ){NAMES.get(name, name)}"
    ):
        launch(*LOST[name])
    assert launch(*LOST[name], accept=True) != expected


HARMLESS = {
    "temporaries": ("scale = 0", loop("scale = run.iteration", "loss = train(scale)")),
    "a sum for a report": ("total = 0", loop("total += train()", "print(total / 2, optimizer.lr)")),
    "a list for a report": (
        "seen = []\nshow = lambda *_: None",
        loop("seen.append(train())", "show(model, seen)", "print(numpy.mean(seen))"),
    ),
    "a report of the rate": (
        "total = 0\ndef report(total, of): print(total, optimizer.lr, of.t)",
        loop("total += train()", "report(total, optimizer)"),
    ),
    "a reset before each use": (
        "meter = Pool()",
        loop("meter.reset()", "for _ in range(run.iteration): meter.query()", "train(meter.seen)"),
    ),
    "an evaluation now and then": (
        "test = chainer.iterators.SerialIterator(data, 10, False, False)\n"
        "def score():\n    test.reset()\n    return sum(map(len, test))",
        loop("train()", "if run.iteration % 5 == 4: state['n'] += score()"),
    ),
    "many branches": (
        "",
        loop("if state is None: pass", *["elif data is None: pass"] * 50, "train()"),
    ),
    "a bar": (
        "import tqdm\nmean = 0",
        "bar = tqdm.trange(0, disable=True)\n"
        + loop(
            "mean = (mean + train()) / 2",
            "bar.set_description(str(mean))",
            header=f"{WHILE[:-1]} or bar.n:",
        ),
    ),
    "a class that is tracked": (
        "class Job:\n    def fit(self, run):\n"
        f"        {WHILE}\n            self.n += 1\n            train(self.n)\n"
        "            run.step()\n"
        "state['job'] = job = Job()\njob.n = 0",
        "job.fit(run)",
    ),
    "a copy to evaluate": (
        "twin = model.copy('copy')",
        loop("train()", "twin.copyparams(model)", "state['n'] = twin(*data._datasets).array"),
    ),
    "an order for each epoch": (
        "",
        f"{WHILE}\n    order = numpy.random.RandomState(run.iteration // 4).permutation(4)\n"
        "    for k in range(run.iteration % 4, 4):\n        train(order[k])\n        run.step()",
    ),
    "a timer": (
        "last = time.time()",
        loop("train()", "state['lap'] = time.time() - last", "last = time.time()"),
    ),
    "a buffer": ("x = numpy.zeros(1)", loop("x[:] = run.iteration", "train(x[0])")),
    "a cache": (
        "cache = {}",
        loop("i = run.iteration % 9", "if i not in cache: cache[i] = i", "train(cache[i])"),
    ),
    "first use": ("table = None", loop("if table is None: table = [2]", "train(table[0])")),
    "not yet changed": ("scale = 1", loop("train(scale)", "if run.iteration > 99: scale = 2")),
    "plain SGD": ("sgd = chainer.optimizers.SGD().setup(model)", loop("train(optimizer=sgd)")),
    "a test iterator": (
        "test = chainer.iterators.SerialIterator(data, 10, False, False)",
        loop("train()", "test.reset()", "for batch in test: state['n'] += len(batch)"),
    ),
    "drawn anew": (
        "def draw():\n    while True:\n        x = numpy.random.rand()\n        yield x\n"
        "noise = draw()",
        loop("train(next(noise))"),
    ),
    "a seed after the resume": ("", "numpy.random.seed(1)\n" + loop("train()")),
    "numbers drawn after the resume": ("", "numpy.random.rand()\n" + loop("train()")),
    "weights only for a new run": (
        "",
        "if not resumed: model.predictor[0].W.array[...] = 0.5\n" + loop("train()"),
    ),
    "ended by the count": (
        "",
        loop("if run.iteration == 12: break", "train()", header="for _ in range(99):"),
    ),
    "a tracked iterator": (
        "",
        loop("train(1, batch)", "if run.iteration == 12: break", header="for batch in batches:"),
    ),
    "a step in a lambda": (
        "for _ in range(1): step = lambda: run.step()",
        f"{WHILE}\n    train()\n    step()",
    ),
    "whole rounds": (
        "",
        "while run.iteration < 14:\n    for k in range(7):\n        train(k)\n        run.step()",
    ),
}
WORKED_OUT = {
    "a count": ("", "n = run.iteration\n" + loop("train(n)", "n += 1", header="while n < 12:")),
    "a range": ("", loop("train(i)", header="for i in range(run.iteration, 12):")),
    "what is left": (
        "",
        "left = 12 - run.iteration\n" + loop("train()", header="for _ in range(left):"),
    ),
    "skipped": (
        "",
        loop("if i < run.iteration: continue", "train(i)", header="for i in range(12):"),
    ),
    "a copy": ("", "n = state['n']\n" + loop("n += 1", "train(n)", "state['n'] = n")),
    "caught up": (
        "stream = in_order()",
        "for _ in range(run.iteration): next(stream)\n" + loop("train(1, next(stream))"),
    ),
    "enumerated": (
        "",
        loop(
            "if run.iteration == 12: break",
            "train(i, batch)",
            header="for i, batch in enumerate(batches, run.iteration):",
        ),
    ),
    "two stages": (
        "",
        loop("train(2)", header="while run.iteration < 5:")
        + "\nif run.iteration == 5: optimizer.lr /= 2\n"
        + loop("train()"),
    ),
    "stages in a list": (
        "",
        "for optimizer.lr, end in [(0.1, 5), (0.2, 12)]:\n    while run.iteration < end:\n"
        "        train()\n        run.step()",
    ),
    "an argument": (
        "def fit(run, at):\n    for i in range(at, 12):\n        train(i)\n        run.step()",
        "fit(run, run.iteration)",
    ),
}


@pytest.mark.parametrize("name", in_turn([*HARMLESS, *WORKED_OUT]))
def test_any_other_resumes_exactly(launch, caplog, name):
    script = {**HARMLESS, **WORKED_OUT}[name]
    launch(*script, stop=7)
    assert launch(*script) == launch(*script, "unbroken")
    assert rig.warnings(caplog) == [] or name == "whole rounds"


@pytest.mark.parametrize(
    "name",
    [
        "a range",
        "a count",
        "caught up",
        "enumerated",
        "two stages",
        "stages in a list",
        "a sum for a report",
    ],
)
def test_a_rollback_is_refused_unless_no_variable_would_have_to_go_back(tmp_path, launch, name):
    script = {**HARMLESS, **WORKED_OUT}[name]
    rig.send(tmp_path / "out", "snapshot at iteration 3", "rollback to iteration 3 at iteration 8")
    assert launch(*script) == launch(*script, "unbroken")
    status = rig.responses(tmp_path / "out")[1]["status"]
    assert status == ("SUCCESS" if name in HARMLESS else "FAILURE")


def test_a_rollback_before_the_launch_needs_no_variable_to_go_back(tmp_path, launch):
    script = WORKED_OUT["a range"]
    rig.send(tmp_path / "out", "snapshot at iteration 3")
    launch(*script, stop=7)
    rig.send(tmp_path / "out", "rollback to iteration 3")
    assert launch(*script) == launch(*script, "unbroken")
    assert rig.responses(tmp_path / "out")[1]["status"] == "SUCCESS"


def test_a_finished_run_is_not_made_longer_without_its_variable(launch):
    before, after = LOST["scale"]
    expected = launch(before, after)
    assert launch(before, after) == expected
    with pytest.raises(SnapshotError, match="variable scale"):
        launch(before, after.replace("12", "14"))


SET_AGAIN = {
    "model/predictor/0/W": ("model.predictor[0].W.array[...] = 0.5", "pass"),
    "optimizer's lr": ("optimizer.lr = 0.5", "optimizer.lr *= 0.9"),
    "optimizer's momentum": ("optimizer.momentum = 0.9", "optimizer.momentum /= 2"),
    "model/predictor/1/W": ("model.predictor[1].W.array *= numpy.random.rand()", "pass"),
    "count of updates": ("optimizer.setup(model)", "pass"),
    "position of batches": ("batches.reset()", "pass"),
    "state.n": ("state['n'] = 1", "state['n'] += 1"),
    "hook WeightDecay": (
        "optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))",
        "if run.iteration == 3: optimizer.remove_hook('WeightDecay')",
    ),
}


@pytest.mark.parametrize("name", SET_AGAIN)
def test_a_line_after_the_resume_may_not_undo_the_run(launch, name):
    line, change = SET_AGAIN[name]
    body = loop("train(state['n'] + 1)", change)
    launch("", f"{line}\n{body}", stop=7)
    with pytest.raises(SnapshotError, match=f"{name}, and so undoes"):
        launch("", f"{line}\n{body}")
    guarded = f"if not resumed: {line}\n{body}"
    assert launch("", guarded) == launch("", guarded, "unbroken")


def test_a_new_line_after_the_resume_wins_once(launch):
    body = loop("train()", "optimizer.lr *= 0.9", "state['n'] = optimizer.lr")
    launch("", body, stop=3)
    launch("", f"optimizer.lr = 0.5\n{body}", stop=5)
    with pytest.raises(SnapshotError, match="lr, and so undoes"):
        launch("", f"optimizer.lr = 0.5\n{body}")
    same = body.replace("train()", "if run.iteration == 3: optimizer.lr = 0.5\n    train()")
    assert launch("", body) == launch("", same, "unbroken")


@pytest.mark.parametrize("line", ["model.predictor[0].W.array[...] = 0.5", "numpy.random.seed(1)"])
def test_the_start_that_a_run_goes_back_to_has_what_such_a_line_has_set(tmp_path, launch, line):
    script = "", f"{line}\n{loop('train()')}"
    rig.send(tmp_path / "out", "rollback to iteration 0 at iteration 5")
    assert launch(*script) == launch(*script, "unbroken")
    assert rig.responses(tmp_path / "out")[0]["status"] == "SUCCESS"


def test_a_snapshot_from_before_the_loop_does_not_count_as_resumed(tmp_path, launch):
    after = f"if not resumed: model.predictor[0].W.array[...] = 0.5\n{loop('train()')}"
    rig.send(tmp_path / "out", "snapshot")
    with pytest.raises(ZeroDivisionError):
        launch("", f"1 / 0\n{after}")
    assert (tmp_path / "out/snapshot_iter_0").exists()
    assert launch("", after) == launch("", after, "unbroken")


@pytest.mark.parametrize("test", ["run.iteration >= 10 or run.stopped", "batches.epoch == 2"])
def test_a_loop_that_tests_for_its_end_after_the_step_trains_no_further(launch, test):
    script = "", loop("train()", header="while True:") + f"\n    if {test}: break"
    expected = launch(*script, "unbroken")
    launch(*script, stop=9)
    launch(*script, stop=10)
    assert [launch(*script), launch(*script)] == [expected, expected]


def test_an_object_that_cannot_be_looked_into_does_not_hinder_the_save(launch, caplog):
    before = "class Odd(list):\n    __len__ = None\nodd = Odd()"
    script = before, loop("odd.append(1)", "train(odd[0])")
    launch(*script, stop=7)
    assert [line[:30] for line in rig.warnings(caplog)] == ["The loop could not be searched"]
    assert launch(*script) == launch(*script, "unbroken")


def test_clearing_the_gradients_after_the_resume_is_refused_only_if_they_are_accumulated(launch):
    step = "model(*data._datasets).backward()", "if STEPS() == STOP: rig.interrupt()"
    accumulating = loop(*step, "if run.iteration % 4 == 3: optimizer.update(); model.cleargrads()")
    launch("", f"model.cleargrads()\n{accumulating}", stop=7)
    with pytest.raises(SnapshotError, match="the gradients"):
        launch("", f"model.cleargrads()\n{accumulating}")
    script = "", f"model.cleargrads()\n{loop('train()')}"
    launch(*script, "other", stop=7)
    assert launch(*script, "other") == launch(*script, "unbroken")


def test_a_block_that_has_ended_without_a_step_counts_as_resumed(launch):
    launch("", "assert not resumed")
    assert launch("", "assert resumed")[1] == 0


def test_a_flag_for_one_step_does_not_hinder_a_rollback(tmp_path, launch):
    once = "if run.iteration == 5 and not tried: tried = True; model.predictor[0].W.array[...] = 9"
    expected = launch("", loop("train()"), "unbroken")
    rig.send(tmp_path / "out", "rollback to iteration 0 at iteration 6")
    assert launch("tried = False", loop("train()", once)) == expected


def test_a_loop_that_takes_a_few_steps_in_each_launch_goes_on(launch):
    script = "", loop("train()", header="while True:") + "\n    if run.iteration % 3 == 0: break"
    assert [launch(*script)[1] for _ in range(3)] == [3, 6, 9]
