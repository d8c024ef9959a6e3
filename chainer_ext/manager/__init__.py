"""Manager: saves a training when it is signalled, and resumes it exactly."""

from chainer_ext.manager._loop import Run
from chainer_ext.manager._manager import Manager

__all__ = ["Manager", "Run"]
