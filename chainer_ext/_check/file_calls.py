"""Sends the calls of Python's file functions through an overlay.

Each replacement takes the overlay and the original function first, then that function's arguments.
"""

from __future__ import annotations

import errno
import functools
import io
import os
import sys
import threading
from typing import Any, Callable, Iterator

from chainer_ext._attach.imports import after_import
from chainer_ext._check.overlay import Overlay

Function = Callable[..., Any]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The audit events that change a file, with the number of their arguments that are paths.
_CHANGES = {"open": 1, "os.remove": 1, "os.truncate": 1, "os.rename": 2}
_thread = threading.local()


def redirect(overlay: Overlay) -> None:
    """Replace the functions under every name that they have so far."""
    replacements: dict[Function, Function] = {
        io.open: _open,
        os.open: _open_descriptor,
        **dict.fromkeys([os.stat, os.access, os.chdir, os.getxattr, os.listxattr], _read),
        **dict.fromkeys([os.lstat, os.readlink], functools.partial(_read, follows_link=False)),
        **dict.fromkeys([os.chmod, os.chown, os.utime, os.truncate, os.setxattr], _write),
        **dict.fromkeys([os.mkdir, os.mkfifo], _make),
        **dict.fromkeys([os.remove, os.unlink, os.rmdir], _remove),
        **dict.fromkeys([os.rename, os.replace], _rename),
        **dict.fromkeys([os.link, os.symlink], _link),
        os.listdir: _list,
        os.scandir: _scan,
    }
    calls = {id(old): _Call(overlay, old, new) for old, new in replacements.items()}
    # Up to Python 3.10, pathlib keeps the functions in a class.
    owners = [getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)]
    owners += [it for name, it in sys.modules.items() if name not in ("posix", "_io")]
    for owner in owners:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if id(value) in calls:
                setattr(owner, name, calls[id(value)])

    for module, (name, replacement) in _IN_LIBRARIES.items():
        after_import(module, functools.partial(_replace, overlay, name, replacement))
    sys.addaudithook(functools.partial(_refuse_other_writes, overlay))


def _replace(overlay: Overlay, name: str, replacement: Function, module: Any) -> None:
    setattr(module, name, _Call(overlay, getattr(module, name), replacement))


class _Call:
    """Stands for a built-in function. A Python function would bind as a method in a class."""

    def __init__(self, overlay: Overlay, original: Function, replacement: Function) -> None:
        functools.update_wrapper(self, original)
        self._overlay, self._original, self._replacement = overlay, original, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_in_overlay", False):
            return self._original(*args, **kwargs)
        _thread.is_in_overlay = True
        try:
            return self._replacement(self._overlay, self._original, *args, **kwargs)
        finally:
            _thread.is_in_overlay = False


class _Entry:
    """An entry of ``os.scandir``, with the path that the script expects."""

    def __init__(self, folder: Any, name: Any, entry: os.DirEntry[str]) -> None:
        self.name, self.path, self._entry = name, os.path.join(folder, name), entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Scan:
    """The result of ``os.scandir``."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def close(self, *error: object) -> None:
        pass

    __exit__ = close


def _is_path(path: Any) -> bool:
    return isinstance(path, (str, bytes, os.PathLike)) and bool(os.fspath(path))


def _resolve(overlay: Overlay, path: Any, dir_fd: int | None, follows_link: bool = True) -> str:
    folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
    return overlay.resolve(os.path.join(folder, os.fsdecode(path)), follows_link)


def _to_read(overlay: Overlay, path: Any, dir_fd: int | None, follows_link: bool = True) -> Any:
    if not _is_path(path):
        return path
    found = overlay.to_read(_resolve(overlay, path, dir_fd, follows_link))
    # The script's own spelling stays, where it leads to the same file. Errors and names show it.
    return path if dir_fd is None and found == os.path.abspath(os.fsdecode(path)) else found


def _to_write(overlay: Overlay, path: Any, dir_fd: int | None, keeps_content: bool = True) -> Any:
    if not _is_path(path):
        return path
    return overlay.to_write(_resolve(overlay, path, dir_fd), keeps_content)


def _open(
    overlay: Overlay, call: Function, file: Any, mode: str = "r", *args: Any, **kw: Any
) -> Any:
    if set(mode) & set("wax+"):
        file = _to_write(overlay, file, None, keeps_content="w" not in mode)
    else:
        file = _to_read(overlay, file, None)
    _thread.is_in_overlay = False  # An `opener` may open another file.
    return call(file, mode, *args, **kw)


def _open_descriptor(
    overlay: Overlay, call: Function, path: Any, flags: int, *args: Any, **kw: Any
) -> Any:
    if flags & _WRITING:
        path = _to_write(overlay, path, kw.get("dir_fd"), keeps_content=not flags & os.O_TRUNC)
    else:
        path = _to_read(overlay, path, kw.get("dir_fd"), not flags & os.O_NOFOLLOW)
    return call(path, flags, *args, **kw)


def _read(
    overlay: Overlay, call: Function, path: Any, *args: Any, follows_link: bool = True, **kw: Any
) -> Any:
    follows_link = kw.get("follow_symlinks", follows_link)
    return call(_to_read(overlay, path, kw.get("dir_fd"), follows_link), *args, **kw)


def _write(overlay: Overlay, call: Function, path: Any, *args: Any, **kw: Any) -> Any:
    return call(_to_write(overlay, path, kw.get("dir_fd")), *args, **kw)


def _make(overlay: Overlay, call: Function, path: Any, *args: Any, **kw: Any) -> Any:
    return call(_new_path(overlay, path, kw.get("dir_fd")), *args, **kw)


def _new_path(overlay: Overlay, path: Any, dir_fd: int | None) -> str:
    resolved = _resolve(overlay, path, dir_fd, follows_link=False)
    if os.path.lexists(overlay.to_read(resolved)):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    return overlay.to_write(resolved)


def _remove(overlay: Overlay, call: Function, path: Any, *, dir_fd: int | None = None) -> None:
    overlay.remove(_resolve(overlay, path, dir_fd, False), is_folder=call.__name__ == "rmdir")


def _rename(overlay: Overlay, call: Function, src: Any, dst: Any, **kw: Any) -> None:
    source = _resolve(overlay, src, kw.get("src_dir_fd"), False)
    overlay.rename(source, _resolve(overlay, dst, kw.get("dst_dir_fd"), False))


def _link(overlay: Overlay, call: Function, src: Any, dst: Any, *args: Any, **kw: Any) -> None:
    if call.__name__ == "link":  # A write to the new name must not reach the original.
        src = _to_write(overlay, src, kw.get("src_dir_fd"))
    call(src, _new_path(overlay, dst, kw.get("dst_dir_fd", kw.get("dir_fd"))))


def _list(overlay: Overlay, call: Function, path: Any = ".") -> Any:
    path = "." if path is None else path
    return [entry.name for entry in _scan(overlay, os.scandir, path)]


def _scan(overlay: Overlay, call: Function, path: Any = ".") -> Any:
    if not _is_path(path):
        return call(path)
    folder, entries = os.fspath(path), overlay.entries(_resolve(overlay, path, None))
    spell = os.fsencode if isinstance(folder, bytes) else os.fsdecode
    return _Scan([_Entry(folder, spell(name), entry) for name, entry in entries])


def _connect(overlay: Overlay, call: Function, database: Any, *args: Any, **kw: Any) -> Any:
    if database != ":memory:" and not kw.get("uri"):
        database = _to_write(overlay, database, None)
    return call(database, *args, **kw)


def _save_tensors(overlay: Overlay, call: Function, obj: Any, f: Any, *args: Any, **kw: Any) -> Any:
    return call(obj, _to_write(overlay, f, None, keeps_content=False), *args, **kw)


def _save_image(overlay: Overlay, call: Function, filename: Any, *args: Any, **kw: Any) -> Any:
    return call(_to_write(overlay, filename, None, keeps_content=False), *args, **kw)


def _open_hdf5(
    overlay: Overlay, call: Function, name: Any, mode: Any, *args: Any, **kw: Any
) -> Any:
    found = _to_read(overlay, name, None) if mode == "r" else _to_write(overlay, name, None)
    return call(os.fsencode(found) if isinstance(name, bytes) else found, mode, *args, **kw)


# By module, the functions that pass a path on to C code.
_IN_LIBRARIES: dict[str, tuple[str, Function]] = {
    "sqlite3": ("connect", _connect),
    "torch.serialization": ("save", _save_tensors),
    "cv2": ("imwrite", _save_image),
    "h5py._hl.files": ("make_fid", _open_hdf5),
}


def _refuse_other_writes(overlay: Overlay, event: str, args: tuple[Any, ...]) -> None:
    """An audit hook, for what does not come through the replacements, such as ``io.FileIO``."""
    if event not in _CHANGES or getattr(_thread, "is_in_overlay", False):
        return
    if event == "open" and not args[2] & _WRITING:
        return
    _thread.is_in_overlay = True
    try:
        for path in filter(_is_path, args[: _CHANGES[event]]):
            real = os.path.realpath(os.fsdecode(path))
            if os.path.isfile(real) and overlay.is_protected(real):
                raise PermissionError(
                    errno.EACCES, "chainer-ext check cannot redirect this write; use open()", real
                )
    finally:
        _thread.is_in_overlay = False
