"""All that knows Chainer's insides. Its modules import Chainer; this one does not."""
