"""Records what a run does to a folder, and builds what a power cut could leave of it.

``kill -9`` cannot show a missing fsync, as the page cache survives it. So, as in ALICE and SQLite's
tests, the disk is modelled. Only this much is taken for granted:

- A file's bytes are safe once the file is synced. Later writes may be lost, cut short or zeros.
- A folder's names are safe once that folder is synced. Of its later changes, the first few survive.
  Folders are independent of each other, and syncing a file does not save its name.
- A rename is atomic.
"""

import collections
import os
import stat
import threading

from chainer_ext._fs import inodes

CALLS = ["replace", "rename", "link", "unlink", "remove", "mkdir", "rmdir", "truncate", "ftruncate"]


class Recorder:
    """Looks at the folder before and after each call that changes names or syncs.

    Its ``events`` are ``("names", {(folder, name): inode or None})``, ``("sync", inode)``,
    ``("bytes", inode, content)`` and the test's own notes.
    """

    def __init__(self, root):
        self.events, self.folders = [], set()
        self._root, self._names, self._contents = root, {}, {}
        self._open = {}  # An inode that is kept open cannot give its number to another file.
        self._lock = threading.RLock()
        self.root = self._identify(root)
        self._look()
        self.events += [("sync", inode) for inode in self._open]
        self.start = len(self.events)

    def patch(self, monkeypatch, skip_sync=lambda path: False):
        def watched(call):
            def wrapper(*args, **kwargs):
                with self._lock:
                    self._look()
                    result = call(*args, **kwargs)
                    self._look()
                    return result

            return wrapper

        def fsync(descriptor):
            if not skip_sync(os.readlink(f"/proc/self/fd/{descriptor}")):
                self.note("sync", os.fstat(descriptor).st_ino)

        for name in CALLS:
            monkeypatch.setattr(os, name, watched(getattr(os, name)))
        monkeypatch.setattr(inodes, "exchange", watched(inodes.exchange))
        monkeypatch.setattr(os, "fsync", fsync)

    def note(self, *event):
        with self._lock:
            self._look()
            self.events.append(event)

    def close(self):
        for descriptor in self._open.values():
            os.close(descriptor)

    def build(self, count, target, draw):
        """Make ``target`` what a power cut after the first ``count`` events may leave."""
        safe, versions = collections.defaultdict(bytes), collections.defaultdict(list)
        changes, unsynced = [], collections.defaultdict(list)
        for kind, *details in self.events[:count]:
            if kind == "bytes":
                versions[details[0]].append(details[1])
            elif kind == "names":
                for folder in {folder for folder, _ in details[0]}:
                    unsynced[folder].append(len(changes))
                changes.append(details[0])
            elif kind == "sync":
                (inode,) = details
                safe[inode] = [safe[inode], *versions.pop(inode, [])][-1]
                unsynced.pop(inode, None)
        lost_in = {
            folder: set(pending[draw.choice([0, draw.randint(0, len(pending)), len(pending)]) :])
            for folder, pending in unsynced.items()
        }
        names = {}
        for index, change in enumerate(changes):
            if all(index in lost_in.get(folder, ()) for folder, _ in change):
                continue
            names.update(change)
        made = {}

        def make(folder, path):
            path.mkdir()
            for (parent, name), inode in names.items():
                if parent != folder or inode is None:
                    continue
                if inode in self.folders:
                    make(inode, path / name)
                elif inode in made:
                    os.link(made[inode], path / name)
                else:
                    made[inode] = path / name
                    made[inode].write_bytes(_what_is_left(safe[inode], versions[inode], draw))

        make(self.root, target)

    def _identify(self, path):
        descriptor = os.open(path, os.O_RDONLY)
        status = os.fstat(descriptor)
        if self._open.setdefault(status.st_ino, descriptor) != descriptor:
            os.close(descriptor)
        if stat.S_ISDIR(status.st_mode):
            self.folders.add(status.st_ino)
        return status.st_ino

    def _look(self):
        names, todo = {}, [(self.root, self._root)]
        for folder, path in todo:
            for entry in os.scandir(path):
                inode = names[folder, entry.name] = entry.stat().st_ino
                if inode not in self._open:
                    self._identify(entry.path)
                if inode in self.folders:
                    todo.append((inode, entry.path))
        changed = {key: names.get(key) for key in {*names, *self._names}}
        changed = {key: inode for key, inode in changed.items() if self._names.get(key) != inode}
        if changed:
            self.events.append(("names", changed))
        self._names = names
        for inode in set(names.values()) - self.folders:
            content = os.pread(self._open[inode], 1 << 22, 0)
            if content != self._contents.get(inode, b""):
                self._contents[inode] = content
                self.events.append(("bytes", inode, content))


def _what_is_left(safe, later, draw):
    if not later:
        return safe
    written = draw.choice(later)
    cut = draw.randint(len(safe) if written.startswith(safe) else 0, len(written))
    return draw.choice([safe, written, written[:cut], written[:cut].ljust(len(written), b"\0")])
