"""The insides of ``chainer-ext ls``, ``verify`` and ``diff``. They read, and never unpickle."""
