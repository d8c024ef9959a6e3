"""Dataset iterators. Importing this module imports Chainer."""

from chainer_ext._compat import require_chainer

require_chainer()

from chainer_ext._chainer.loaders.seeded_iterator import SeededIterator  # noqa: E402

__all__ = ["SeededIterator"]
