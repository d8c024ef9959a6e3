"""Each kind of state that the manual promises to restore, as a change to a ``Training``.

To add a kind, write a function under ``@kind``. Its state must change as the run goes on, and must
move the weights; ``test_matrix.py`` checks that. Let its closures hold only what they need, never
the training, or a snapshot would find the state by a way that a user's script lacks.
"""

import collections
import copy
import dataclasses
import enum
import random
import types

import chainer
import chainer.functions as F
import numpy

import rig

KINDS = {}
NOISE = numpy.random.RandomState()
CALLS = 0
SETTINGS = types.ModuleType("settings")


def kind(function):
    KINDS[function.__name__] = function
    return function


def each_step(training, read):
    """After each update, add a little of ``read(step)`` to the weights."""
    weights = training.model.w

    def nudge(step):
        weights.array += numpy.float32(read(step) / 256)

    training.actions.append(nudge)


def at_step(training, when, change):
    def once(step):
        if step == when:
            change()

    training.actions.append(once)


def add_child(training, link):
    """Give the model a link that its input goes through."""
    with training.model.init_scope():
        training.model.child = link
    training.model.filters.append(link)


@kind
def weights_momentum_order_and_numpys_generator(training):
    """Every training has these."""


@kind
def pythons_generator(training):
    random.seed(0)
    each_step(training, lambda step: random.random())


class Noise:
    def __init__(self):
        self.generator = numpy.random.default_rng(1)

    def __call__(self, x):
        return x * numpy.float32(self.generator.uniform(0.5, 1))


@kind
def generator_in_a_dataset(training):
    noise = Noise()
    training.use(chainer.datasets.TransformDataset(training.data, lambda x: (noise(x[0]),)))


@kind
def generator_that_a_datasets_code_names(training):
    NOISE.seed(1)

    def transform(example):
        return (example[0] * numpy.float32(NOISE.rand()),)

    training.use(chainer.datasets.TransformDataset(training.data, transform))


@kind
def generator_in_an_iterator(training):
    sampler = chainer.iterators.ShuffleOrderSampler(numpy.random.RandomState(1))
    training.use(training.data, order_sampler=sampler)


@kind
def generator_in_a_link(training):
    training.model.filters.append(Noise())


@kind
def generator_in_a_links_closure(training):
    generator = random.Random(1)
    training.model.filters.append(lambda x: x * numpy.float32(generator.random()))


@kind
def generator_in_an_extension(training):
    generator = training.held["generator"] = numpy.random.RandomState(1)
    each_step(training, lambda step: generator.rand())


@kind
def generator_in_a_trigger(training):
    generator = numpy.random.RandomState(1)
    shift = chainer.training.extensions.ExponentialShift("lr", 0.9)
    training.extensions.append((shift, lambda trainer: generator.rand() < 0.5))


@kind
def generator_in_an_optimizer_hook(training):
    noise = Noise()

    def shake(optimizer):
        optimizer.target.w.grad = noise(optimizer.target.w.grad)

    training.optimizer.add_hook(shake, name="shake", timing="pre")


if hasattr(numpy.random.Generator, "spawn"):  # Since NumPy 1.25.

    @kind
    def what_spawn_makes_next(training):
        generator = training.held["generator"] = numpy.random.default_rng(1)
        each_step(training, lambda step: generator.spawn(1)[0].random())


@kind
def averaged_model(training):
    model = training.model
    mean = training.held["mean"] = copy.deepcopy(model)

    def average(step):
        mean.w.array += (model.w.array - mean.w.array) / 4
        return mean.w.array

    each_step(training, average)


@kind
def second_optimizer_and_iterator(training):
    link = copy.deepcopy(training.model)
    optimizer = chainer.optimizers.MomentumSGD(0.02).setup(link)
    batches = chainer.iterators.SerialIterator(training.data, 3, shuffle=False)
    training.held.update(side=link, side_optimizer=optimizer, side_batches=batches)

    def train(step):
        optimizer.update(link, *chainer.dataset.concat_examples(next(batches)))
        return link.w.array

    each_step(training, train)


@kind
def accumulated_gradients(training):
    def update(step, optimizer, x):
        if step % 4 == 1:
            optimizer.target.cleargrads()
        optimizer.target(x).backward()
        if step % 4 == 0:
            optimizer.update()

    training.update = update


class Smoothing:
    name, timing, call_for_each_param = "Smoothing", "pre", True

    def __init__(self):
        self.calls, self.means = 0, {}

    def __call__(self, rule, param):
        self.calls += 1
        mean = self.means.setdefault(param.name, numpy.zeros_like(param.grad))
        mean += (param.grad - mean) / self.calls
        param.grad[...] = mean


@kind
def numbers_and_arrays_of_an_optimizer_hook(training):
    training.optimizer.add_hook(Smoothing())


@kind
def changed_batch_size(training):
    batches = training.batches
    at_step(training, 5, lambda: setattr(batches, "batch_size", 1))


@kind
def unseeded_split(training):
    examples = chainer.datasets.TupleDataset(numpy.random.rand(14, 4).astype(numpy.float32))
    training.use(chainer.datasets.split_dataset_random(examples, 10, training.launch)[0])


@kind
def changed_hyperparameters(training):
    optimizer = training.optimizer

    def decay(step):
        optimizer.momentum *= 0.9

    training.actions.append(decay)


@kind
def hyperparameter_of_one_parameter(training):
    hyperparam = training.model.w.update_rule.hyperparam
    at_step(training, 2, lambda: setattr(hyperparam, "lr", 0.03))


@kind
def frozen_parameter(training):
    add_child(training, chainer.links.Scale(W_shape=(4,)))
    at_step(training, 2, training.model.child.disable_update)
    training.optimizer.setup(training.model)


@kind
def dynamic_loss_scale(training):
    optimizer = training.optimizer
    optimizer.loss_scaling(interval=3)
    # By itself the scale only changes the rounding, which may leave no trace.
    each_step(training, lambda step: optimizer._loss_scale)


class HalfPrecision(chainer.Link):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.gain = chainer.Parameter(numpy.ones(4, numpy.float16))

    def forward(self, x):
        return x * F.cast(self.gain, numpy.float32)


@kind
def float32_master_weights(training):
    add_child(training, HalfPrecision())
    training.optimizer.setup(training.model).use_fp32_update()


class Recurrent(chainer.Link):
    def __init__(self):
        super().__init__()
        self.reset_state()

    def reset_state(self):
        self.h = None

    def forward(self, x):
        self.h = chainer.Variable(x if self.h is None else (x + self.h.array) / 2)
        return self.h


@kind
def hidden_state_of_a_recurrent_link(training):
    add_child(training, Recurrent())


@kind
def state_of_msvag(training):
    training.optimizer = chainer.optimizers.MSVAG(0.01).setup(training.model)


@kind
def tracked_object_with_serialize(training):
    class Counter:
        count = 0

        def serialize(self, serializer):
            self.count = int(serializer("count", self.count))

    track_counter(training, Counter())


@kind
def tracked_object_with_state_dict(training):
    class Counter:
        __slots__ = ["count"]

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    track_counter(training, Counter())


class Agent:
    pass


@kind
def tracked_instance(training):
    track_counter(training, Agent())


def track_counter(training, counter):
    counter.count = 0
    training.tracked["counter"] = counter

    def count(step):
        counter.count += 1
        return counter.count

    each_step(training, count)


@kind
def tracked_array(training):
    total = training.tracked["total"] = numpy.zeros(4)
    each_step(training, lambda step: numpy.add(total, step, out=total))


@kind
def tracked_variable(training):
    total = training.tracked["total"] = chainer.Variable(numpy.zeros(4))
    each_step(training, lambda step: numpy.add(total.array, step, out=total.array))


@kind
def tracked_generators(training):
    ours, pythons = numpy.random.default_rng(1), random.Random(1)
    training.tracked.update(ours=ours, pythons=pythons)
    each_step(training, lambda step: ours.random() + pythons.random())


@kind
def tracked_dict(training):
    table = training.tracked["table"] = {"total": 0}

    def add(step):
        table["total"] += step
        table[f"step {step}"] = step
        return table["total"] + len(table)

    each_step(training, add)


@kind
def tracked_list_deque_set_and_tuple(training):
    rows, recent, seen, pair = [], collections.deque(maxlen=4), set(), ([], "name")
    training.tracked.update(rows=rows, recent=recent, seen=seen, pair=pair)

    def add(step):
        for sequence in (rows, recent, pair[0]):
            sequence.append(step)
        seen.add(step)
        return sum([*rows, *recent, *seen, *pair[0]]) / 16

    each_step(training, add)


@kind
def counter_in_an_updater(training):
    def update(step, optimizer, x):
        update.calls += 1
        optimizer.update(optimizer.target, x * numpy.float32(min(1, update.calls / 9)))

    update.calls = 0
    training.update = training.held["update"] = Callable(update)


class Callable:
    """A plain loop cannot track a function, so it tracks this."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)


def held_each_step(training, read):
    training.held["read"] = Callable(read)
    each_step(training, read)


@kind
def best_score_in_an_extension(training):
    class Best:
        best = numpy.inf

        def __call__(self, step):
            self.best = min(self.best, abs(step - 4))
            return self.best

    held_each_step(training, Best())


@kind
def variables_of_a_closure(training):
    total, seen = 0, []

    def add(step):
        nonlocal total
        total += step
        seen.append(step)
        return total + len(seen)

    held_each_step(training, add)


@kind
def global_variable(training):
    def count(step):
        global CALLS
        CALLS += 1
        return CALLS

    globals()["CALLS"] = 0
    held_each_step(training, count)


@kind
def variable_of_a_module(training):
    def count(step):
        SETTINGS.calls += 1
        return SETTINGS.calls

    SETTINGS.calls = 0
    held_each_step(training, count)


@kind
def class_attribute(training):
    class Counter:
        calls = 0

        def __call__(self, step):
            Counter.calls += 1
            return self.calls

    held_each_step(training, Counter())


@kind
def attribute_that_the_run_deletes(training):
    box = training.held["box"] = types.SimpleNamespace(bonus=3)
    at_step(training, 2, lambda: delattr(box, "bonus"))
    each_step(training, lambda step: getattr(box, "bonus", 0))


class Caching(chainer.Link):
    def forward(self, x):
        scale = getattr(self, "cached", 1)
        self.cached = 1 - x.mean(axis=0) / 2
        return x * scale


@kind
def value_that_a_link_has_cached(training):
    add_child(training, Caching())


class Phase(enum.Enum):
    EARLY, LATE = 1, 5


@dataclasses.dataclass
class Stage:
    phase: Phase
    start: int


@kind
def instances_and_enums_that_the_run_makes(training):
    box = training.held["box"] = types.SimpleNamespace(stage=None, stages=[])

    def advance(step):
        if step in (1, 3):
            box.stage = Stage(Phase.EARLY if step == 1 else Phase.LATE, step)
            box.stages.append(box.stage)
        if box.stage is None:
            return 0
        box.stage.start += 1
        return box.stage.phase.value + box.stages[-1].start

    each_step(training, advance)


@kind
def records_that_the_script_draws_into_a_tracked_list(training):
    count = 2 + training.launch
    stages = training.tracked["stages"] = [Stage(Phase.LATE, count + n) for n in range(count)][::-1]
    stages[0].noise = random.Random(count)
    each_step(training, lambda step: sum(it.start for it in stages) + stages[0].noise.random())


@kind
def references_into_long_tracked_containers(training):
    few, many = [numpy.zeros(1) for _ in range(101)], [[0] for _ in range(1001)]
    training.tracked.update(few=few, many=many)
    array, row = few[7], many[7]

    def add(step):
        array[0] += 1
        row[0] += 1
        return few[7][0] + many[7][0]

    each_step(training, add)


@kind
def values_made_in_initialize(training):
    class Decay(chainer.training.Extension):
        def initialize(self, trainer):
            self.first = trainer.updater.get_optimizer("main").target.w.array.copy()
            self.calls = 0

        def __call__(self, trainer):
            self.calls += 1
            weights = trainer.updater.get_optimizer("main").target.w.array
            weights -= (weights - self.first) / numpy.float32(self.calls + 3)

    training.extensions.append((Decay(), (1, "iteration")))


def augment(example):
    return (example[0] * numpy.float32(numpy.random.rand()),)


@kind
def multiprocess_iterator_with_augmentation(training):
    training.data = chainer.datasets.TransformDataset(training.data, augment)
    training.batches = chainer.iterators.MultiprocessIterator(
        training.data, 2, n_processes=1, shared_mem=1000
    )


class Memory(chainer.Link):
    def __init__(self, model):
        super().__init__()
        self.gain, self.h = [model.w], None

    def forward(self, x):
        self.h = chainer.as_variable(x) if self.h is None else (x + self.h * self.gain[0]) / 2
        return self.h


@kind
def backpropagation_through_time(training):
    """The graph is cut after steps 3, 6, 7, 9 and 10, so the matrix's breaks need not wait."""
    memory = Memory(training.model)
    add_child(training, memory)

    def update(step, optimizer, x):
        optimizer.update(optimizer.target, x)
        if step in (3, 6, 7, 9, 10):
            memory.h.unchain_backward()

    training.update = update


class Scaled(chainer.dataset.DatasetMixin):
    def __init__(self, data):
        self.data, self.gains = data, numpy.ones(4, numpy.float32)

    def __len__(self):
        return len(self.data)

    def get_example(self, index):
        return (self.data[index][0] * self.gains,)


@kind
def small_array_in_a_dataset(training):
    data = Scaled(training.data)
    training.use(data)

    def anneal(step):
        if step % 4 == 0:
            data.gains[step % 3] *= 0.5

    training.actions.append(anneal)


@kind
def examples_that_the_run_changes(training):
    (examples,) = training.data._datasets
    at_step(training, 2, lambda: numpy.multiply(examples, 0.5, out=examples))
    at_step(training, 8, lambda: numpy.multiply(examples, 0.5, out=examples))


class Cached(Scaled):
    def __init__(self, data):
        super().__init__(data)
        self.cache, self.level = {}, 1

    def get_example(self, index):
        if index not in self.cache:
            self.cache[index] = self.load(index)
        return (self.cache[index] / numpy.float32(self.level),)

    def load(self, index):
        return self.data[index][0]


@kind
def integer_beside_a_datasets_cache(training):
    training.use(data := Cached(training.data))
    at_step(training, 2, lambda: setattr(data, "level", 2))
    at_step(training, 8, lambda: setattr(data, "level", 3))


@kind
def cache_of_random_results(training):
    class Noisy(Cached):
        def load(self, index):
            return augment(self.data[index])[0]

    training.use(Noisy(training.data))


@kind
def hooks_that_the_run_adds_and_removes(training):
    optimizer = training.optimizer
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.5))

    def change(step):
        if step == 2:
            optimizer.remove_hook("WeightDecay")
            optimizer.add_hook(Smoothing())
        elif step == 8:
            optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(0.5))

    training.actions.append(change)


@kind
def chainers_configuration(training):
    chainer.global_config.gain = 0
    at_step(training, 2, lambda: setattr(chainer.global_config, "gain", 1))
    at_step(training, 8, lambda: setattr(chainer.global_config, "gain", 2))
    each_step(training, lambda step: chainer.config.gain)


@kind
def private_state_of_a_librarys_object(training):
    helper = rig.Helper(_recent=[], _part=rig.Helper(_total=0))

    def add(step):
        helper._recent.append(step)
        helper._part._total += step
        return len(helper._recent) + helper._part._total

    held_each_step(training, add)


@kind
def new_function_in_chainers_dataset(training):
    training.use(data := chainer.datasets.TransformDataset(training.data, tuple))

    def switch(step):
        if step % 3 == 2:
            data._transform = lambda it: (it[0] / numpy.float32(step),)

    training.actions.append(switch)


@kind
def copy_of_the_model_that_the_run_makes(training):
    model, kept = training.model, training.held.setdefault("kept", {})

    def follow(step):
        if step % 3 == 2:
            kept["target"] = copy.deepcopy(model)
        return kept["target"].w.array if kept else 0

    each_step(training, follow)
