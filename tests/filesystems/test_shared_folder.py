"""Jobs on two hosts that share a folder, while links and power fail: ``tox -e filesystems``."""

import json
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from filesystems import hosts

import harness

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("CHAINER_EXT_FILESYSTEMS"), reason="run by `tox -e filesystems`"
    ),
    pytest.mark.timeout(600),
]

CHAINER_EXT = [sys.executable, "-m", "chainer_ext"]
SAVING = {"exit_code": 75, "trigger": [5, "iteration"]}

PLUGIN = """
import os

def attach(trainer, options):
    trainer.get_extension("LogReport")._log_name = None  # Chainer's own write dies in an outage.
    mark = lambda trainer, body: os.write(1, f"marked {body}\\n".encode())
    trainer.get_extension("CommandsExtension").add_receiver("mark", mark)
"""

SENDER = """
import random, sys, time
from chainer_ext import cli

out, first = sys.argv[1], int(sys.argv[2])
random.seed(first)
for number in range(first, first + 100):
    if random.random() < 0.7:
        with open(f"{out}/commands", "a") as file:
            file.write(f"mark {number}\\n")
    else:
        assert cli.main(["send", out, "mark", str(number)]) == 0
    time.sleep(random.uniform(0, 0.4))
"""

EDITOR = """
import json, os, pathlib

text = pathlib.Path("commands").read_text()
json.loads(text)  # For a second after a rewrite, sshfs shows only as much as the old file had.
pathlib.Path("saved").write_text(text + "mark 200\\n")
os.replace("saved", "commands")
"""


@pytest.fixture(params=list(hosts.PROGRAMS))
def cluster(request, tmp_path):
    programs = ["ip", "unshare", "nsenter", *hosts.PROGRAMS[request.param]]
    missing = [name for name in programs if not shutil.which(name, path=hosts.PATH)]
    assert os.geteuid() == 0 and not missing, f"Run as root, with these installed: {missing}"
    (tmp_path / "plugin.py").write_text(PLUGIN)
    cluster = hosts.Cluster(tmp_path)
    try:
        getattr(cluster, f"mount_{request.param}")()
        yield cluster
    finally:
        cluster.close()


def start_job(cluster, host, name="run", **options):
    options = {"commands": True, "manager": SAVING, "plugin": cluster.root / "plugin.py", **options}
    return host.start(*harness.job_command(out=cluster.shared / name, **options))


def interrupt(process):
    """Signal the job, which is the child of ``nsenter``, unless it has ended."""
    if process.popen.poll() is None:
        for job in psutil.Process(process.popen.pid).children():
            job.send_signal(signal.SIGTERM)


def marks(job):
    lines = job.output.splitlines()
    return sorted(int(line.split()[1]) for line in lines if line.startswith("marked "))


def stored(folder):
    """The files as the server has them."""
    paths = [path for path in folder.iterdir() if path.is_file()]
    return {path.name: path.read_bytes() for path in paths if "fuse_hidden" not in path.name}


def test_200_commands_from_two_hosts_each_run_once(cluster):
    out = cluster.shared / "run"
    job = start_job(cluster, cluster.a, epochs=10**5, delay=0.05, manager={})
    job.wait_for("^iteration 3$")
    senders = [
        host.start(sys.executable, "-c", SENDER, out, first)
        for host, first in [(cluster.a, 0), (cluster.b, 100)]
    ]
    for sender in senders:
        sender.wait(0)
    harness.wait_until(lambda: len(set(marks(job))) == 200, "all commands", 60)

    def has_all_responses():
        return (cluster.export / "run/commands").read_text().count("SUCCESS") >= 200

    harness.wait_until(has_all_responses, "all responses")
    edit = ["env", "--chdir", out, sys.executable, "-c", EDITOR]
    harness.wait_until(lambda: cluster.b.succeeds(*edit), "the editor to see the whole file")
    job.wait_for("^marked 200$")
    cluster.b.run("env", "--chdir", out, "sh", "-c", "echo mark 201 >> commands")
    job.wait_for("^marked 201$")
    assert json.loads(cluster.b.run(*CHAINER_EXT, "stop", out, "--wait"))["status"] == "SUCCESS"
    job.wait(0)
    assert marks(job) == list(range(202))
    assert len(json.loads((cluster.export / "run/commands").read_text())) == 203


def test_a_cut_link_never_lets_two_jobs_write(cluster):
    options = {"epochs": 10**5, "delay": 0.05}
    first = start_job(cluster, cluster.a, **options)
    first.wait_for("^iteration 12$")
    refused = start_job(cluster, cluster.b, **options)
    refused.wait(1)
    assert " on a (job.py, since " in refused.output

    cluster.set_link(cluster.a, "down")
    second = start_job(cluster, cluster.b, **options)
    second.wait_for(r"(?s)Resumed from.*^iteration")
    interrupt(second)
    second.wait(75)
    left = stored(cluster.export / "run")

    cluster.set_link(cluster.a, "up")
    harness.wait_until(lambda: cluster.a.succeeds("touch", cluster.shared / "back"), "the mount")
    interrupt(first)
    first.wait(1)
    assert "was taken over by process" in first.output
    assert stored(cluster.export / "run") == left


def test_after_a_power_cut_another_host_ends_with_the_unbroken_weights(cluster):
    harness.run_job(cluster.root / "unbroken")
    for name in ("watched", "run"):
        start_job(cluster, cluster.a, name, events=[[17, 0, "hang"]]).wait_for("^waiting")

    def state():
        return json.loads(cluster.b.run(*CHAINER_EXT, "status", "--json", watched))["state"]

    watched = cluster.shared / "watched"
    assert state() == "running"
    cluster.set_link(cluster.a, "down")  # First, so that no connection is closed in good order.
    cluster.a.power_off()
    cut_at = time.monotonic()
    job = start_job(cluster, cluster.b)
    job.wait_for("Resumed from")
    print(f"Resumed {time.monotonic() - cut_at:.0f} s after the power cut.")
    assert time.monotonic() - cut_at < 90
    job.wait(0)
    assert state() == "dead"
    harness.assert_identical(
        harness.finals(cluster.b.home), harness.finals(cluster.root / "unbroken")
    )
