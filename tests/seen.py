"""A list for tests, in a file of its own so that a loop without Chainer can import it."""

from chainer_ext._state import walk


class Seen(list):
    """A list of what a test observes. No snapshot holds it, so it does not go back with a run."""


walk.OPAQUE += (Seen,)
