"""Stand-ins for Chainer's ``save_npz`` and ``load_npz``: the same files, fast and safe."""

from __future__ import annotations

import difflib
import os
from concurrent.futures import Future
from typing import (
    TYPE_CHECKING,
    Any,
    BinaryIO,
    Callable,
    Mapping,
    MutableMapping,
    Protocol,
    Sequence,
    Union,
)

from chainer_ext._compat import require_chainer
from chainer_ext._engine.result_files import note_saved
from chainer_ext._fs.files import local_path
from chainer_ext._log import logger
from chainer_ext._npz import background as writer_thread
from chainer_ext._npz.errors import MissingKeyError
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import is_open, write_npz
from chainer_ext._store.record import PREFIX, read_record

if TYPE_CHECKING:
    from chainer_ext._chainer.loading import Loader

__all__ = ["load_npz", "save_npz"]

_File = Union[str, "os.PathLike[str]", BinaryIO]
_Name = Union[str, Callable[[str], bool]]


class _Serializable(Protocol):
    def serialize(self, serializer: Any) -> None: ...


def save_npz(
    file: _File,
    obj: _Serializable | Mapping[str, Any],
    compression: bool = False,
    *,
    background: bool = False,
) -> Future[None] | None:
    """Save an object as an npz file that stock Chainer and ``numpy.load`` read.

    If the process or the machine stops during the write, the path still holds the old file.
    Once the call returns, the new file is on the disk.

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
        note_saved(local_path(file))  # A URL is refused.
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
    obj: _Serializable | MutableMapping[str, Any],
    path: str = "",
    strict: bool = True,
    ignore_names: _Name | Sequence[_Name] | None = None,
    *,
    allow_pickle: bool = False,
) -> None:
    """Load an npz file, ours or stock Chainer's, into an object.

    If the load fails, the object is unchanged. A load that restores nothing logs a warning, and so
    does a name in ``ignore_names`` that matches no key.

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

    ignored = _Ignored(ignore_names)
    _checked(obj)
    if not (isinstance(obj, MutableMapping) or hasattr(obj, "serialize")):
        raise TypeError(f"A {type(obj).__name__} cannot be changed. Load into a dict.")
    writer_thread.wait()  # The file may be the one in flight.
    with Archive(file) as archive:
        read_record(archive.container)  # Refuses a newer format.
        ignore = None if ignore_names is None else ignored
        loader = Loader(archive, path, strict, ignore, allow_pickle, for_load_npz=True)
        if not isinstance(obj, MutableMapping):
            loader.load(obj)
        elif obj:
            loader.load(_Entries(obj))
        else:
            keys = [k for k in archive.members if k.startswith(path) and not k.startswith(PREFIX)]
            wanted = [key for key in keys if not ignored(key)]
            archive.verify(wanted)
            if path and strict and not keys:
                raise MissingKeyError(f"{archive.name} does not fit: it has no key under {path!r}.")
            obj.update({key[len(path) :]: loader.fetch(key, None) for key in wanted})
        _warn_of_slips(loader, ignored)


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


class _Ignored:
    """The rules in ``ignore_names``.

    Attributes:
        unmatched: The names among them that no key has matched yet.
    """

    def __init__(self, names: _Name | Sequence[_Name] | None) -> None:
        rules = [] if names is None else names if isinstance(names, (list, tuple)) else [names]
        if not all(isinstance(rule, str) or callable(rule) for rule in rules):
            raise ValueError(
                "ignore_names must be a key, a function of the key, or a list of those."
            )
        self._names = {rule for rule in rules if isinstance(rule, str)}
        self._functions = [rule for rule in rules if callable(rule)]
        self.unmatched = set(self._names)

    def __call__(self, key: str) -> bool:
        self.unmatched.discard(key)
        return key in self._names or any(function(key) for function in self._functions)


def _warn_of_slips(loader: Loader, ignored: _Ignored) -> None:
    """Warn of a load that restored nothing, and of ignored names that matched no key."""
    file, path = loader.source.name, loader.path
    keys = [key for key in loader.source.members if not key.startswith(PREFIX)]
    for name in sorted(ignored.unmatched.difference(keys)):
        close = [key for key in keys if f"/{name.strip('/')}/" in f"/{key}/"]
        close = close or difflib.get_close_matches(name, keys, 1)
        hint = f" A name is a whole key, such as {close[0]!r}." if close else ""
        logger.warning("ignore_names has %r, which matches no key of %s.%s", name, file, hint)
    if keys and not loader.used:
        wanted = [key for key in loader.present if not ignored(key)]
        other = loader.other_path(wanted[0]) if wanted else None
        hint = f"It has keys such as {keys[0]!r}." if other is None else f"Pass path={other!r}."
        logger.warning("Nothing was loaded from %s with path=%r. %s", file, path, hint)
