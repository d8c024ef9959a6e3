"""``chainer-ext check``: runs a script unbroken and interrupted, and compares the runs."""
