"""The mirror on a real S3 server, SeaweedFS, on loopback. ``tox -e s3`` runs this."""

import gc
import io
import json
import os
import random
import shutil
import signal
import socket
import sys
import time

import fsspec
import psutil
import pytest

import harness
from chainer_ext._mirror.storage import Storage

pytestmark = [
    pytest.mark.skipif("CHAINER_EXT_S3" not in os.environ, reason="tox -e s3 runs it"),
    pytest.mark.timeout(900),
]

KEY, SECRET = "made-up-key", "made-up-secret"
LIMITED_KEY = "made-up-limited-key"
SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in sockets]
    for server in sockets:
        server.close()
    return ports


class Server:
    def __init__(self, folder):
        import s3fs

        folder.mkdir()
        identity = {"name": "test", "actions": ["Admin", "Read", "Write", "List"]}
        identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        limited = {"name": "limited", "actions": ["Read", "Write", "List"]}
        limited["credentials"] = [{"accessKey": LIMITED_KEY, "secretKey": SECRET}]
        (folder / "s3.json").write_text(json.dumps({"identities": [identity, limited]}))
        names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names))))
        self._folder = folder
        self._command = [
            *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=100"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self.client = s3fs.S3FileSystem(endpoint_url=self.url, use_listings_cache=False)

    def start(self):
        self.process = harness.Process(self._command, self._folder)

        def answers():
            assert self.process.popen.poll() is None, self.process.output
            try:
                self.client.makedirs("bucket", exist_ok=True)
                self.client.pipe_file("bucket/probe", b"x" * 100_000)
            except Exception:
                return False
            return True

        harness.wait_until(answers, "the server")

    def kill(self):
        self.process.signal(signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def server(tmp_path, monkeypatch):
    assert shutil.which("weed"), "Install SeaweedFS: conda-forge has it as seaweedfs."
    for name in [name for name in os.environ if name.startswith("AWS_") or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    variables = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    variables.update(CONFIG_FILE=os.devnull, SHARED_CREDENTIALS_FILE=os.devnull, MAX_ATTEMPTS="1")
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = Server(tmp_path / "server")
    monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", server.url)
    server.start()
    return server


def options(mirror="s3://bucket/run", **more):
    manager = {"exit_code": 75, "trigger": [5, "iteration"], "mirror": mirror}
    plugin = harness.JOB.parent / "cluster/saboteur.py"
    return {"manager": manager, "commands": True, "plugin": plugin, **more}


def test_a_folder_that_is_deleted_at_each_of_10_interruptions(tmp_path, server):
    harness.run_job(tmp_path / "unbroken", **{**options(), "manager": None})
    folder, last = tmp_path / "broken", None
    for at in sorted(random.Random(0).sample(range(1, 40), 10)):
        output = harness.run_job(folder, expect=75, events=[[at, 0, "SIGTERM"]], **options()).output
        assert last is None or f"at iteration {last}." in output
        shutil.rmtree(folder / "result")
        last = at
    harness.run_job(folder, **options())
    harness.assert_identical(harness.finals(folder), harness.finals(tmp_path / "unbroken"))
    # Two snapshots with their manifests, the run's start, one claim and the mirror's marker.
    assert len(server.client.ls("bucket/run")) == 7


def test_a_misspelt_bucket_is_an_error(tmp_path, server, monkeypatch):
    # For an administrator, SeaweedFS creates any bucket that is written to.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", LIMITED_KEY)
    harness.run_job(tmp_path / "right", epochs=1, **options())
    output = harness.run_job(tmp_path / "typo", expect=1, **options("s3://bukcet/run")).output
    assert "cannot be read" in output and not server.client.exists("bukcet")


def test_a_server_that_stops_in_mid_upload(tmp_path, server):
    large = options(ballast=160, epochs=1)  # So that the upload has several parts.
    harness.run_job(tmp_path / "unbroken", **{**large, "manager": None})
    folder = tmp_path / "broken"
    harness.run_job(folder, expect=75, events=[[2, 0, "SIGTERM"]], **large)
    process = harness.start_job(folder, events=[[4, 0, "SIGTERM"]], **large)
    harness.wait_until(lambda: server.client.list_multipart_uploads("bucket"), "the upload")
    server.kill()
    process.wait(75)
    assert "The last upload failed" in process.output and SECRET not in process.output

    shutil.rmtree(folder / "result")
    refused = harness.run_job(folder, expect=1, **large).output
    assert "cannot be read" in refused and "iteration 1\n" not in refused
    server.start()
    assert "at iteration 2." in harness.run_job(folder, **large).output
    harness.assert_identical(harness.finals(folder), harness.finals(tmp_path / "unbroken"))


def test_an_upload_that_is_given_up_leaves_no_parts(tmp_path, server):
    storage = Storage("s3://bucket/run", str(tmp_path))
    fsspec.config.conf["s3"] = {"endpoint_url": server.url}
    try:
        has_parts = lambda: bool(server.client.list_multipart_uploads("bucket"))  # noqa: E731
        assert not storage.write("large", io.BytesIO(bytes(30 << 20)), give_up=has_parts)
        gc.collect()
        assert not has_parts() and storage.sizes() == {}
    finally:
        del fsspec.config.conf["s3"]


def freeze_in_mid_run(folder, server, *wrapper):
    """Start a job that stops itself at iteration 7, freeze the server, and return the job."""
    command = harness.job_command(events=[[7, 0, "SIGSTOP"]], **options())
    folder.mkdir()
    process = harness.Process([*wrapper, *command], folder)
    process.wait_for("^pid")
    training = psutil.Process(process.pid())
    harness.wait_until(lambda: training.status() == psutil.STATUS_STOPPED, "iteration 7")
    server.process.signal(signal.SIGSTOP)
    return process, training


@pytest.mark.parametrize(("grace", "limit"), [(["--grace", "10"], 10), ([], 30)])
def test_a_frozen_server_in_an_interruption(tmp_path, server, grace, limit):
    wrapper = [sys.executable, "-m", "chainer_ext", "run", *grace, "--"]
    process, training = freeze_in_mid_run(tmp_path / "job", server, *wrapper)
    started = time.monotonic()
    process.signal(signal.SIGTERM)
    process.wait_for("asked to save")
    training.resume()
    process.wait(75)
    assert time.monotonic() - started < limit
    assert "Waiting for the upload to the mirror s3://bucket/run" in process.output
    assert "The last upload failed" in process.output and "killed" not in process.output


def test_a_frozen_server_at_the_end(tmp_path, server, monkeypatch):
    monkeypatch.setenv("CHAINER_EXT_MIRROR_TIMEOUT", "8")
    folder = tmp_path / "job"
    process, training = freeze_in_mid_run(folder, server)
    training.resume()
    process.wait(1)
    assert "no answer for 8 s" in process.output and "The last upload failed" in process.output
    server.process.signal(signal.SIGCONT)
    assert "already at its end" in harness.run_job(folder, **options()).output
    shutil.rmtree(folder / "result")
    assert "already at its end" in harness.run_job(folder, **options()).output
