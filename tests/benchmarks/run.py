"""Measures chainer_ext beside its floors and its peers, and prints a table of ratios."""

import argparse
import contextlib
import datetime
import importlib
import json
import logging
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import metadata
from pathlib import Path

import measure
import report

sys.path.append(str(Path(__file__).resolve().parents[1]))
import harness

# Each row runs in a process of its own: its module, its function, and its number of ranks.
ROWS = {
    "costs": ("rows_training", "costs", None),
    "lost": ("rows_kills", "lost", None),
    "kills": ("rows_kills", "kills", None),
    "long-log": ("rows_training", "long_log", None),
    "transitions": ("rows_state", "transitions", None),
    "status": ("rows_training", "status", None),
    "save": ("rows_files", "save", None),
    "sinks": ("rows_files", "sinks", None),
    "pause": ("rows_files", "pause", None),
    "load": ("rows_files", "load", None),
    "memory": ("rows_files", "memory", None),
    "idle": ("rows_training", "idle", None),
    "idle-mpi": ("rows_ranks", "idle", 2),
    "ranks": ("rows_ranks", "ranks", 4),
    "resume-mpi": ("rows_ranks", "resume", 2),
    "traffic": ("rows_ranks", "traffic", 4),
    "hooked": ("rows_training", "hooked", None),
    "loader": ("rows_loading", "loader", None),
    "gpu": ("rows_gpu", "gpu", None),
}
PEERS = ["torch", "safetensors", "orbax-checkpoint"]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--rows", nargs="+", choices=ROWS, help="default: all but gpu, lost and kills")
    option("--dir", default="build", help="a folder on the disk to measure (default: build)")
    option("--json", type=Path, help="where every sample goes (default: DIR/benchmark.json)")
    option("--docs", type=Path, help="also refresh these rows in this manual: docs")
    option("--from", dest="earlier", type=Path, help="measure nothing; report on this JSON")
    option("--rehearse", action="store_true", help="tiny inputs, to see that the rows run")
    option("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    left_out = ["gpu"] if options.rehearse else ["gpu", "lost", "kills"]
    options.rows = options.rows or [row for row in ROWS if row not in left_out]
    return options


def work(row, setting):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    module, function, ranks = ROWS[row]
    module = importlib.import_module(module)
    date = datetime.date.today().isoformat()
    tables = [{"row": row, "date": date, **table} for table in getattr(module, function)(setting)]
    if ranks is None or module.WORLD.rank == 0:
        (setting.folder / "tables.json").write_text(json.dumps(tables))


def run(row, options):
    """Returns a row's tables, or None if it could not be measured."""
    ranks = ROWS[row][2]
    if ranks and not harness.find_mpiexec():
        print("It needs mpiexec: install the mpich extra.", file=sys.stderr)
        return None
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.dir) as folder:
        command = [
            *harness.mpiexec(ranks, lockstep=False),
            sys.executable,
            __file__,
            "--worker",
            row,
        ]
        command += ["--dir", folder, *["--rehearse"] * options.rehearse]
        if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
            return None
        return json.loads(Path(folder, "tables.json").read_text())


def describe_machine(folder):
    versions = {"Linux": platform.release().split("-")[0], "Python": platform.python_version()}
    for package in ["numpy", "chainer", *PEERS]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    file_system = subprocess.check_output(["df", "--output=fstype", folder], text=True).split()[-1]
    return {
        "date": datetime.date.today().isoformat(),
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": measure.cores(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "file_system": file_system,
        "versions": versions,
        "absent": [peer for peer in PEERS if peer not in versions],
    }


def main():
    options = parse()
    if options.worker:
        return work(options.worker, measure.Setting(Path(options.dir).resolve(), options.rehearse))
    if options.earlier:
        results = json.loads(options.earlier.read_text())
    else:
        os.makedirs(options.dir, exist_ok=True)
        results = {"machine": describe_machine(options.dir), "tables": [], "failed": []}
        for row in options.rows:
            began = time.monotonic()
            tables = run(row, options)
            results["tables"] += tables or []
            results["failed"] += [row] * (tables is None)
            print(f"{row}: {time.monotonic() - began:.0f} s", file=sys.stderr)
        report.write_json(results, options.json or Path(options.dir, "benchmark.json"))
    print(report.as_text(results))
    if results["failed"]:
        return f"These rows could not be measured: {', '.join(results['failed'])}"
    if options.docs:
        report.write_docs(report.with_recorded(results, options.docs, list(ROWS)), options.docs)
    return None


if __name__ == "__main__":
    sys.exit(main())
