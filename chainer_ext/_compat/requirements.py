"""The two names of ``pkg_resources`` that ``chainer.testing`` uses, on ``importlib.metadata``.

``import chainer`` loads ``chainer.testing``, and setuptools 82 dropped ``pkg_resources``. With
these, ``with_requires`` and ``without_requires`` still skip the right tests.
"""

from __future__ import annotations


class ResolutionError(Exception):
    """A requirement is not met."""


class WorkingSet:
    """The installed distributions."""

    def require(self, *requirements: str) -> None:
        """Raises :class:`ResolutionError` unless all, such as ``"numpy>=1.10"``, are installed."""
        from importlib import metadata

        from packaging.requirements import Requirement

        for text in requirements:
            requirement = Requirement(text)
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                raise ResolutionError(f"{requirement.name} is not installed") from None
            if not requirement.specifier.contains(version, prereleases=True):
                raise ResolutionError(f"{text} is required, but {version} is installed")
