"""The insides of ``chainer-ext run``: starts a job, asks it to save, and clears up after it."""
