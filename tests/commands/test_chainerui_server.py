"""The real ChainerUI 0.11.0 server steers a run. ``tox -e chainerui`` installs it."""

import contextlib
import json
import os
import socket
import urllib.request

import pytest

import harness

SERVER = os.environ.get("CHAINERUI_SERVER")


@pytest.mark.skipif(not SERVER, reason="needs the ChainerUI server: run tox -e chainerui")
def test_the_server_lists_the_run_sends_commands_and_shows_the_responses(tmp_path):
    job = harness.start_job(tmp_path / "project", commands=True, epochs=10**5, delay=0.02)
    job.wait_for("^iteration 6$")
    env = {"CHAINERUI_ROOT": str(tmp_path / "root")}
    create = ["project", "create", "-d", tmp_path / "project", "-n", "test"]
    for words in (["db", "create"], ["db", "upgrade"], create):
        harness.Process([SERVER, *words], tmp_path, env).wait(0)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = harness.Process(
        [SERVER, "server", "--host", "127.0.0.1", "--port", port], tmp_path, env
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, data=None):
        url = f"http://127.0.0.1:{port}/api/v1/projects/1/results{path}"
        body = data and json.dumps(data).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with opener.open(request, timeout=harness.PATIENCE) as reply:
            return json.load(reply)

    def results():
        assert server.popen.poll() is None, server.output
        with contextlib.suppress(urllib.error.URLError):
            return ask("")["results"]

    def answered():
        (result,) = results()
        commands = result["commands"]
        return result if len(commands) == 4 and all(c["response"] for c in commands) else None

    (listed,) = harness.wait_until(results, "the server")
    assert listed["pathName"] == str(tmp_path / "project/result")
    assert listed["logs"]

    values = {"optimizer": "Adam", "hyperparam": {"beta1": 0.5, "beta2": None}}
    ask("/1/commands", {"name": "adjust_hyperparams", "body": values, "schedule": None})
    ask("/1/commands", {"name": "take_snapshot", "body": None, "schedule": None})
    with open(tmp_path / "project/result/commands", "a") as file:
        file.write("set beta2=0.9\n")
    job.wait_for("Command at iteration .*beta2")
    epoch = job.output.count("\niteration") // 10 + 3
    ask("/1/commands", {"name": "stop", "body": None, "schedule": {"key": "epoch", "value": epoch}})
    job.wait(0)

    result = harness.wait_until(answered, "the responses")
    adjusted, snapshot, typed, stop = (command["response"] for command in result["commands"])
    assert {r["status"] for r in (adjusted, snapshot, typed, stop)} == {"SUCCESS"}
    assert adjusted["body"]["hyperparam"]["beta1"] == 0.5
    assert stop["epoch"] >= epoch
    assert [s["iteration"] for s in result["snapshots"]] == [snapshot["iteration"]]
    with pytest.raises(urllib.error.HTTPError, match="400"):
        ask("/1/commands", {"name": "stop"})
