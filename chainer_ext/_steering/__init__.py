"""The commands file, for any training loop. Nothing here imports Chainer or NumPy.

A command passes through these modules, in order:

1. ``file/watcher`` notices each version of the file, and ``parse`` turns its bytes into commands.
2. ``file/reconcile`` decides which of them are new, and ``journal`` records that on disk.
   ``queue`` joins these steps.
3. ``dispatcher`` picks the commands that are due. Up to here, only rank 0 takes part.
4. ``executor`` runs them on every rank, through ``receivers``, against a ``loop.Loop``.
   ``rollback_runner`` carries out a ``rollback``, and ``replay`` repeats earlier decisions.
5. The response goes into the journal, and ``file/render`` writes the file again.

``client`` and ``status`` serve the command line. The modules that they import avoid
``dataclasses``, which is slow to import.
"""
