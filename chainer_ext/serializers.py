"""Stand-ins for Chainer's ``save_npz`` and ``load_npz``: the same files, fast and safe."""

from __future__ import annotations

import os
from concurrent.futures import Future
from typing import Any, BinaryIO, Callable, Mapping, MutableMapping, Sequence, Union

from chainer_ext._compat import require_chainer
from chainer_ext._fs.files import local_path
from chainer_ext._npz import background as writer_thread
from chainer_ext._npz.errors import MissingKeyError
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import is_open, write_npz
from chainer_ext._store.record import PREFIX, read_record

__all__ = ["load_npz", "save_npz"]

_File = Union[str, "os.PathLike[str]", BinaryIO]
_Name = Union[str, Callable[[str], bool]]


def save_npz(
    file: _File, obj: Any, compression: bool = False, *, background: bool = False
) -> Future[None] | None:
    """Save an object as an npz file that stock Chainer and ``numpy.load`` read.

    A path is written atomically and durably: it holds the old file or the whole new one,
    whenever the process or the machine stops.

    Args:
        file: A path, or a file open for binary writing.
        obj: A link, optimizer, trainer or anything else with ``serialize``, or a dict of arrays.
        compression: Deflate the arrays. Weights shrink by about 7%, at many times the cost.
        background: Return once the state is copied, and write it on another thread.

    Returns:
        With ``background``, a future that is done when the file is, and holds any error.
    """
    require_chainer()
    from chainer_ext._chainer import saving

    if isinstance(file, (str, os.PathLike)):
        local_path(file)  # Refuses a URL.
    arrays = saving.as_arrays(
        _checked(obj) if isinstance(obj, Mapping) else saving.collect(_checked(obj))
    )
    if not background:
        write_npz(file, arrays, compression=compression)
        return None
    # The working directory may change before the writer opens the file.
    target = file if is_open(file) else _anchored(file)
    return writer_thread.submit(
        arrays, lambda copies: write_npz(target, copies, compression=compression)
    )


def load_npz(
    file: _File,
    obj: Any,
    path: str = "",
    strict: bool = True,
    ignore_names: _Name | Sequence[_Name] | None = None,
    *,
    allow_pickle: bool = False,
) -> None:
    """Load an npz file, ours or stock Chainer's, into an object, which an error leaves unchanged.

    Args:
        file: A path, or a file open for binary reading.
        obj: A link, optimizer, trainer or anything else with ``serialize``. A dict has its
            arrays filled in place; an empty one receives all that the file has under ``path``.
        path: The prefix of the object's keys, such as ``"updater/model:main/"``.
        strict: Whether a key that the file lacks is an error.
        ignore_names: Keys to leave alone: a key, a function of the key, or a list of those.
        allow_pickle: Load pickled objects, which can run any code. ``None`` never needs it.

    Raises:
        SnapshotError: If the file is damaged, is not an npz file, or does not fit. For a missing
            key it is also a ``KeyError``, as in Chainer.
    """
    require_chainer()
    from chainer_ext._chainer.loading import Loader

    ignore = _ignoring(ignore_names)
    _checked(obj)
    if not (isinstance(obj, MutableMapping) or hasattr(obj, "serialize")):
        raise TypeError(f"A {type(obj).__name__} cannot be changed. Load into a dict.")
    writer_thread.wait()  # The file may be the one in flight.
    with Archive(file) as archive:
        read_record(archive.container)  # Refuses a newer format.
        loader = Loader(archive, path, strict, ignore, allow_pickle, for_load_npz=True)
        if not isinstance(obj, MutableMapping):
            loader.load(obj)
        elif obj:
            loader.load(_Entries(obj))
        else:
            keys = [k for k in archive.members if k.startswith(path) and not k.startswith(PREFIX)]
            wanted = [key for key in keys if not (ignore and ignore(key))]
            archive.verify(wanted)
            if path and strict and not keys:
                raise MissingKeyError(f"{archive.name} does not fit: it has no key under {path!r}.")
            obj.update({key[len(path) :]: loader.fetch(key, None) for key in wanted})


class _Entries:
    """A dict as an object with ``serialize``."""

    def __init__(self, entries: MutableMapping[str, Any]) -> None:
        self._entries = entries

    def serialize(self, serializer: Any) -> None:
        from chainer import Variable

        for key, value in self._entries.items():
            if isinstance(value, Variable):
                value.array = serializer.verbatim(key, value.array)
            else:
                self._entries[key] = serializer.verbatim(key, value)


def _anchored(path: Any) -> str:
    # Not `abspath`, which takes `link/..` for the folder that holds the link.
    name: str = os.fsdecode(path)
    return name if not name or os.path.isabs(name) else os.path.join(os.getcwd(), name)


def _checked(obj: Any) -> Any:
    if isinstance(obj, Mapping):
        for key, value in obj.items():
            if not isinstance(key, str):
                raise TypeError(f"The keys of an npz file are text, so {key!r} cannot be one.")
            if hasattr(value, "serialize"):
                raise TypeError(
                    f"A dict must hold arrays, and {key!r} is a {type(value).__name__}. "
                    "Give that its own file."
                )
    elif not hasattr(obj, "serialize"):
        raise TypeError(
            f"obj must have a serialize method or be a dict of arrays, not {type(obj).__name__}. "
            "The file comes first, then the object."
        )
    return obj


def _ignoring(names: _Name | Sequence[_Name] | None) -> Callable[[str], bool] | None:
    if names is None:
        return None
    rules: list[Any] = list(names) if isinstance(names, (list, tuple)) else [names]
    if not all(isinstance(rule, str) or callable(rule) for rule in rules):
        raise ValueError("ignore_names must be a key, a function of the key, or a list of those.")
    return lambda key: any(key == rule if isinstance(rule, str) else rule(key) for rule in rules)
