"""Persist keeps a model's record in a folder, and Checker opens it again."""

from chainer_ext.persist._checker import Checker
from chainer_ext.persist._persist import Persist

__all__ = ["Checker", "Persist"]
