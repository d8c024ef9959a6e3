import pytest

from chainer_ext.cli import main


@pytest.fixture
def cli(capsys):
    """Calls ``chainer-ext``, and returns its status and all that it printed."""

    def call(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return call
