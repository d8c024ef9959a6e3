"""The result files that a snapshot's record names go to the mirror and come back with it."""

import types
from pathlib import Path

import numpy
import pytest
from mirror.flaky import Flaky

import rig
from chainer_ext._engine.uploads import Uploads
from chainer_ext._mirror.download import fetch_newest
from chainer_ext._mirror.remote import RESULTS, RemoteFolder
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore

NAME = "trainer_snapshot.npz"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return RemoteFolder(f"flaky://me@host{tmp_path}/mirror")


@pytest.fixture
def save(mirror):
    uploads, store = Uploads(), SnapshotStore("out")
    Path("out", RESULTS).mkdir(parents=True)

    def save_and_upload(iteration, *ids):
        for result in set(ids) - {"dead"}:
            Path("out", RESULTS, result).write_text(result)
        notes = {"branch": "ab", "results": {"persist": {f"{it}.npz": it for it in ids}}}
        store.save({"a": numpy.zeros(1)}, Record("run", iteration, notes=notes), SaveOptions(NAME))
        uploads.upload_now([types.SimpleNamespace(store=store, mirror=mirror)], store.path(NAME))

    yield save_and_upload
    uploads.finish(None)


def fetched(mirror):
    Path("empty").mkdir()
    fetch_newest(mirror, SnapshotStore("empty"), "run", lambda record: (NAME, None))
    return {path.name: path.read_text() for path in Path("empty", RESULTS).iterdir()}


def test_each_is_uploaded_once_and_kept_while_a_snapshot_names_it(mirror, save, monkeypatch):
    written = []
    monkeypatch.setattr(Flaky, "before_write", staticmethod(written.append))
    save(1, "a", "b")
    save(2, "a", "c")
    save(3, "a", "d-1")
    names = [Path(path).name for path in written if "result-" in path or ".json" in path]
    assert [name[7:] if name.startswith("result-") else "|" for name in names] == [
        *("a", "b", "|", "c", "|", "d-1", "|")
    ]
    assert not Path("mirror/result-b").exists()
    assert fetched(mirror) == {"a": "a", "c": "c", "d-1": "d-1"}


def test_a_missing_one_is_a_warning_and_a_path_is_no_id(mirror, save, caplog):
    save(1, "a", "dead", "../outside")
    assert fetched(mirror) == {"a": "a"}
    assert ["dead is missing" in line for line in rig.warnings(caplog)] == [True, True]


def test_a_snapshot_does_not_count_while_its_result_cannot_be_uploaded(
    mirror, save, monkeypatch, caplog
):
    def refuse(path):
        if "result-b" in path:
            raise ConnectionError

    monkeypatch.setattr(Flaky, "before_write", staticmethod(refuse))
    save(1, "a")
    save(2, "b")
    assert "will be tried again" in caplog.text and len(mirror.snapshots()) == 1
    monkeypatch.setattr(Flaky, "before_write", staticmethod(lambda path: None))
