"""Snapshotter: keeps a numbered history of a run, from any loop or as a Trainer extension."""

from chainer_ext.snapshotter._snapshotter import SnapshotConfig, Snapshotter

__all__ = ["SnapshotConfig", "Snapshotter"]
