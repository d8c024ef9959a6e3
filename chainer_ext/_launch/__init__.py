"""The launcher behind ``chainer-ext run``: starts a job, asks it to save, and cleans up."""
