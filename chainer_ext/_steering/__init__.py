"""The commands file, for any training loop. Nothing here imports Chainer or NumPy.

From bytes to commands: ``text``, ``relaxed_json``, ``lines``, ``entries``, ``reader``.
Exactly once, on rank 0: ``watch`` sees each version of the file, ``merge`` tells what is new in
it, ``journal`` remembers, and ``desk`` joins the three. On every rank: ``participant`` runs the
commands against a ``loop.Loop``, which is all that a front end has to provide.

What the command line imports does without ``dataclasses``, which is slow to import.
"""
