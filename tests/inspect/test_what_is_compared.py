"""``diff`` and ``export`` say and write only what the file bears out."""

import json

import numpy
import pytest

import harness
from chainer_ext.cli import main

MODEL = "updater/model:main/"
RANK_1 = "_chainer_ext/rank1/"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(list(words)), "".join(capsys.readouterr()))


def as_bytes(document):
    return numpy.frombuffer(json.dumps(document).encode(), numpy.uint8)


def summary(prefix="", **sums):
    at = prefix + "extensions/LogReport/_summary/"
    numbered = {f"{at}_summaries/{n}/_x": x for n, x in enumerate(sums.values())}
    return {at + "_names": json.dumps(list(sums)), **numbered}


def test_summaries_are_compared_by_name_on_each_rank(cli):
    numpy.savez("a.npz", **summary(loss=1.0, gain=2.0), **summary(RANK_1, gain=4.0, loss=3.0))
    numpy.savez("b.npz", **summary(gain=2.0, loss=1.0), **summary(RANK_1, loss=3.0, gain=4.0))
    numpy.savez("c.npz", **summary(gain=1.0, loss=2.0), **summary(RANK_1, loss=3.0, gain=4.0))
    assert cli("diff", "a.npz", "b.npz")[0] == 0
    status, text = cli("diff", "a.npz", "c.npz")
    assert status == 1 and "_summaries/loss/_x: 1.0 against 2.0" in text


@pytest.mark.parametrize(
    ("common", "first", "second", "are_the_same"),
    [
        ({MODEL + "W": 1}, {"updater/iteration": 1}, {"updater/iteration": 2}, True),
        ({}, {"_chainer_ext/pickle": as_bytes(1)}, {"_chainer_ext/pickle": as_bytes(2)}, False),
        ({}, {"optimizer/W": 1}, {"optimizer/W": 2}, False),
        ({}, {MODEL + "next_time": 1}, {MODEL + "next_time": 2}, False),
        (
            {MODEL + "W": 1},
            {RANK_1 + "_chainer_ext/absent": as_bytes([])},
            {RANK_1 + "_chainer_ext/absent": as_bytes([MODEL + "W"])},
            False,
        ),
    ],
)
def test_weights_are_called_the_same_only_if_compared(cli, common, first, second, are_the_same):
    numpy.savez("a.npz", **common, **first)
    numpy.savez("b.npz", **common, **second)
    status, text = cli("diff", "a.npz", "b.npz")
    assert (status, "are the same" in text) == (1, are_the_same)


def test_export_puts_the_ranks_layers_together(cli):
    first = {MODEL + "a/W": 1, MODEL + "lazy/W": None, MODEL + "bn/avg_mean": 2}
    second = {MODEL + "b/W": 3, MODEL + "lazy/W": 4, MODEL + "bn/avg_mean": 5}
    numpy.savez("a.npz", **first, **{RANK_1 + key: value for key, value in second.items()})
    assert cli("export", "a.npz")[0] == 0
    assert harness.read_npz("model.npz") == {"a/W": 1, "bn/avg_mean": 2, "b/W": 3, "lazy/W": 4}


def test_export_refuses_other_weights_under_one_name_until_a_rank_is_chosen(cli, tmp_path):
    numpy.savez("a.npz", **{MODEL + "W": 1, RANK_1 + MODEL + "W": 2})
    for options, advice in [([], "with --rank"), (["--rank", "2"], "--rank takes 0 to 1")]:
        status, text = cli("export", "a.npz", *options)
        assert status and advice in text and not (tmp_path / "model.npz").exists()
    assert cli("export", "a.npz", "--rank", "1")[0] == 0
    assert harness.read_npz("model.npz") == {"W": 2}
