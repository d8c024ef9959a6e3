"""A copy-on-write view of the file system: a changed file is a copy in the scratch folder.

The copy of ``/a/b`` is ``ROOT/a/b``, which is also where ``scratch.redirect`` puts it. A removed
file stays where it is, and gets a mark. All of this is on disk, so the ranks, their workers and the
next launch see the same files.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import shutil
from os.path import isdir, isfile, islink, lexists

_SYSTEM = re.compile("/(dev(?!/shm/)|proc|sys)/")  # People keep files in /dev/shm.
_MOST_LINKS = 40


class Overlay:
    """Says which file stands for a path. Its methods need Python's own file functions.

    Args:
        root: The folder for the copies.
        folder: The check's own folder, whose files need no protection.
        began: A cache's files that are newer than this need none either.
    """

    def __init__(self, root: str, folder: str, began: float) -> None:
        self._root, self._marks, self._began = root, root + ".removed", began
        self._own = folder + "/"
        # Otherwise each run would download its dataset and compile its kernels again.
        caches = (
            os.environ.get("CHAINER_DATASET_ROOT", "~/.chainer"),
            os.environ.get("CUPY_CACHE_DIR", "~/.cupy"),
            "~/.cache/matplotlib",
        )
        self._caches = tuple(os.path.realpath(os.path.expanduser(it)) + "/" for it in caches)

    def resolve(self, path: str, follows_link: bool = True) -> str:
        """Return the absolute path with no symbolic link in it, as the script sees the links."""
        if not path.startswith("/"):
            # The script may have changed into a folder that only the overlay has.
            here = os.getcwd()
            is_copy = here.startswith(self._root + "/")
            path = f"{here[len(self._root) :] if is_copy else here}/{path}"
        resolved, names, links = "", [name for name in path.split("/") if name not in ("", ".")], 0
        while names:
            name = names.pop(0)
            candidate = resolved.rpartition("/")[0] if name == ".." else f"{resolved}/{name}"
            is_followed = (names or follows_link) and not _SYSTEM.match(candidate)
            if is_followed and islink(found := self.to_read(candidate)):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = os.readlink(found)
                names[:0] = [name for name in target.split("/") if name not in ("", ".")]
                resolved = "" if target.startswith("/") else resolved
            else:
                resolved = candidate
        return resolved or "/"

    def is_protected(self, path: str) -> bool:
        """Say whether a resolved path must not be written to."""
        if self._is_free(path + "/") or "/__pycache__/" in path + "/":
            return False
        if (path + "/").startswith(self._caches):
            return lexists(path) and os.lstat(path).st_ctime < self._began
        return lexists(path) or not any(cache.startswith(path + "/") for cache in self._caches)

    def to_read(self, path: str) -> str:
        """Return the copy if there is one, or if the file was removed. Otherwise the original."""
        copy = self._root + path
        if self._is_free(path):
            return path
        if self._is_removed(path):
            return copy
        return copy if lexists(copy) and not (isdir(copy) and isdir(path)) else path

    def to_write(self, path: str, keeps_content: bool = True) -> str:
        """Return where to write, with a copy of the file there if it exists."""
        if not self.is_protected(path):
            return path
        found, copy = self.to_read(path), self._root + path
        if isdir(self.to_read(os.path.dirname(path))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if found == copy or not lexists(found):
            return copy
        if islink(found) or (isfile(found) and keeps_content):
            # Another rank must not see half a copy.
            partial = f"{self._mark(path)}.{os.urandom(4).hex()}"
            os.makedirs(self._marks, exist_ok=True)
            shutil.copy2(found, partial, follow_symlinks=False)
            os.replace(partial, copy)
        elif isfile(found):
            open(copy, "ab").close()
        elif isdir(found):
            os.makedirs(copy, exist_ok=True)
        else:
            return path  # A pipe or a socket has no content to protect.
        return copy

    def entries(self, path: str) -> list[tuple[str, os.DirEntry[str]]]:
        """Return the name and the entry of each file in a folder."""
        found, copy = self.to_read(path), self._root + path
        entries = {entry.name: entry for entry in os.scandir(found)}
        if found == path and isdir(self._marks):
            names = [name for name in entries if not self._is_removed(os.path.join(path, name))]
            entries = {name: entries[name] for name in names}
        if found == path and isdir(copy):
            entries.update((entry.name, entry) for entry in os.scandir(copy))
        return list(entries.items())

    def remove(self, path: str, is_folder: bool) -> None:
        """Remove a file or an empty folder."""
        if is_folder and self.entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        written = self.to_write(path, keeps_content=False)
        if written != path or not self.is_protected(path):
            (os.rmdir if is_folder else os.remove)(written)
        self._hide(path)

    def rename(self, source: str, target: str) -> None:
        """Move a file or a folder."""
        moved = self._copy_tree(source)
        written = self.to_write(target, keeps_content=False)
        if written == target and self.is_protected(target):
            written = self._root + target
        try:
            os.replace(self.to_write(source), written)
        except OSError as error:
            if error.errno != errno.EXDEV:  # A cache and the copies may be on different disks.
                raise
            shutil.move(self.to_write(source), written)
        for path in moved:
            self._hide(path)

    def _is_free(self, path: str) -> bool:
        return path.startswith(self._own) or bool(_SYSTEM.match(path))

    def _copy_tree(self, path: str) -> list[str]:
        written, paths = self.to_write(path), [path]
        if isdir(written) and not islink(written):
            for name, _ in self.entries(path):
                paths += self._copy_tree(os.path.join(path, name))
        return paths

    def _hide(self, path: str) -> None:
        if lexists(path) and self.is_protected(path):
            os.makedirs(self._marks, exist_ok=True)
            open(self._mark(path), "ab").close()

    def _is_removed(self, path: str) -> bool:
        return os.access(self._mark(path), os.F_OK)

    def _mark(self, path: str) -> str:
        return f"{self._marks}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"
