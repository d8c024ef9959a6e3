"""Manager: saves a training when it is signalled, and resumes it exactly."""

from chainer_ext.manager._manager import Manager
from chainer_ext.manager._run import Run

__all__ = ["Manager", "Run"]
