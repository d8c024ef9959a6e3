"""Receivers for ``job.py``. ``mark`` appends its iteration and body to ``marks.<rank>``."""

import sys


def attach(trainer, options):
    rank = 0 if options["style"] == "alone" else sys.modules["mpi4py.MPI"].COMM_WORLD.rank

    def mark(trainer, body):
        with open(f"marks.{rank}", "a") as file:
            file.write(f"{trainer.updater.iteration} {body}\n")

    def fail_on(trainer, body):
        if rank == body:
            raise RuntimeError("out of luck")

    extension = trainer.get_extension("CommandsExtension")
    extension.add_receiver("mark", mark)
    extension.add_receiver("fail_on", fail_on)
    for name in ("echo", "evaluate"):
        extension.add_receiver(name, lambda trainer, body: body)
    if rank == 0:
        extension.add_receiver("lonely", mark)
