"""``chainer-ext check``: runs a script unbroken and interrupted, and compares the runs.

``procedure``, ``launches`` and ``comparison`` run in the command's own process. They pass a
``plan`` to the script's processes, where ``script.enter`` sets up the other modules.
"""
