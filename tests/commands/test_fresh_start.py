"""A fresh start in a used folder takes over none of the earlier run's decisions."""

import types

import chainer_ext
import rig
from chainer_ext import cli


def test_a_plain_loop_that_does_not_resume_has_an_empty_history(tmp_path, capsys):
    def launch(resumes):
        optimizer = types.SimpleNamespace(hyperparam={"lr": 1.0})
        with chainer_ext.Run(tmp_path) as run:
            run.track(optimizer=optimizer)
            if resumes:
                run.resume()
            while run.iteration < 3:
                run.step()
        cli.main(["history", str(tmp_path)])
        return optimizer.hyperparam["lr"], capsys.readouterr().out

    rig.send(tmp_path, "set lr=0.5")
    assert launch(resumes=True) == (0.5, "set lr=0.5 at iteration 0\n")
    assert launch(resumes=False) == (1.0, "")
