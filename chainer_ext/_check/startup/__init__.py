"""The folder that ``chainer-ext check`` puts on the ``PYTHONPATH`` of the script."""
