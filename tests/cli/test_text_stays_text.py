"""A name, tag, metric or file name forges no line and no escape code, and breaks no plot."""

import json
import logging
from xml.etree import ElementTree

import chainer
import numpy
import pytest
from chainer.training import extensions
from commands.rig import Run

import chainer_ext

NASTY = "x\x1b[2J\x9b\x00\nforged\rforged\u2028forged --> <b> $\\frac{$ \u202e 学習"
NASTY_NAME = NASTY.replace("\x00", "")


def assert_is_text(output):
    assert "x\\x1b[2J" in output
    assert not {"\x1b", "\x9b", "\x00", "\u202e"} & set(output)
    assert not [line for line in output.splitlines() if line.startswith("forged")]


@pytest.fixture
def out(tmp_path, caplog):
    caplog.set_level(logging.INFO, "chainer_ext")
    run = Run(tmp_path / NASTY_NAME, stop=(4, "iteration"), receivers={NASTY: lambda *_: NASTY})
    run.write([{"name": NASTY}, {"name": NASTY + "?"}])
    run.trainer.extend(lambda _: chainer.report({NASTY: 1.0}), name="report", priority=500)
    run.trainer.extend(extensions.LogReport(trigger=(2, "iteration")))
    with chainer_ext.Manager(NASTY, run.trainer):
        run.go()
    return run.out


def test_in_the_log(out, caplog):
    assert_is_text("\n".join(record.getMessage() for record in caplog.get_records("setup")))


def test_on_the_terminal(out, cli):
    numpy.savez(out / "a.npz", **{NASTY_NAME: 1})
    numpy.savez(out / "b.npz", **{NASTY_NAME: 2})
    (out / f"{NASTY_NAME}.npz").write_bytes(b"PK\x03\x04")
    for words in [
        ("status", out),
        ("status", out.parent),
        ("ls", out),
        ("verify", out),
        ("diff", out / "a.npz", out / "b.npz"),
        ("send", out, NASTY_NAME),
        ("stop", out.parent),
        ("status", out / "missing"),
    ]:
        assert_is_text(cli(*words)[1])
    assert NASTY in json.loads(cli("status", out, "--json")[1])["metrics"]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_in_a_plot(out, cli, tmp_path):
    assert cli("plot", out, "-o", tmp_path / "plot.svg")[0] == 0
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
