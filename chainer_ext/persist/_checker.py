"""A model's folder, to read and to add to."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
from typing import TYPE_CHECKING, Any, Callable, Mapping, Optional, OrderedDict

from chainer_ext._chainer import conversion
from chainer_ext._compat import require_chainer
from chainer_ext._fs import atomic, scratch
from chainer_ext._fs.files import local_path
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._store.params import Pickled
from chainer_ext.persist import _documents, _history, _values

if TYPE_CHECKING:
    import numpy
    from chainer import Link

    # A parameter that has no shape yet is `None`.
    State = OrderedDict[str, Optional[numpy.ndarray]]

JSON_FILES = {"describe": "describe.json", "training_info": _history.FILE_NAME}


class Checker:
    """Reads the folder that a ``Persist`` wrote, and adds to it. A missing value is ``None``.

    ``checker(name=value)`` stores any value, and ``checker["name"]`` reads it. Opening and reading
    change nothing on the disk, and only ``model`` needs Chainer.

    Args:
        path: The folder. The default is named after the working directory, inside it.
        increment: Make a new folder: the first of ``path@1``, ``path@2``, ... that is free.
        allow_pickle: Allow ``model``, ``model_class`` and other stored objects, whose loading can
            run any code. States, ``describe`` and ``training_info`` never need it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        increment: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self._path = claim(scratch.redirect(folder_of(path))) if increment else folder_of(path)
        self._allow_pickle = allow_pickle
        if os.path.lexists(self._path) and not os.path.isdir(self._path):
            raise NotADirectoryError(errno.ENOTDIR, "A model's path must be a folder", self._path)
        _documents.read_note(self._marker)  # Refuses a newer format.

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        model_path: str | os.PathLike[str] | None = None,
        allow_pickle: bool = False,
    ) -> Checker:
        """Open a folder that must exist. ``model_path`` is XenonPy's name for ``path``."""
        if (path is None) == (model_path is None):
            raise TypeError("Give the folder once: as path or as model_path.")
        checker = cls(model_path if path is None else path, allow_pickle=allow_pickle)
        if not os.path.isdir(checker.path):
            raise FileNotFoundError(errno.ENOENT, "No such model folder", checker.path)
        return checker

    @property
    def path(self) -> str:
        """The folder's absolute path."""
        return self._path

    @property
    def model_name(self) -> str:
        """The folder's own name."""
        return os.path.basename(self._path)

    @property
    def files(self) -> list[str]:
        """The names of all that is stored."""
        names = {name for name in JSON_FILES if os.path.exists(self._file(name))}
        return sorted(names.union(_values.names_in(self._path)), key=_counting_order)

    @property
    def describe(self) -> dict[str, Any] | None:
        """Versions, device, times and the user's own entries."""
        return self["describe"]

    @property
    def training_info(self) -> list[dict[str, Any]] | None:
        """A row for each iteration, for ``pandas.DataFrame``."""
        return self["training_info"]

    @property
    def model_structure(self) -> str | None:
        """The model as it prints."""
        return self["model_structure"]

    @property
    def model_class(self) -> Any:
        """What builds the model."""
        return self["model_class"]

    @property
    def model_params(self) -> Any:
        """The arguments of ``model_class``."""
        return self["model_params"]

    @property
    def init_state(self) -> State | None:
        """The model's arrays before training, by key. Set it to such a dict, or to a link."""
        return self["init_state"]

    @init_state.setter
    def init_state(self, state: Link | Mapping[str, object]) -> None:
        self(init_state=_require_state(state))

    @property
    def final_state(self) -> State | None:
        """The model's arrays at the end of a finished run. Set it like ``init_state``."""
        return self["final_state"]

    @final_state.setter
    def final_state(self, state: Link | Mapping[str, object]) -> None:
        self(final_state=_require_state(state))

    @property
    def model(self) -> Link | None:
        """A new copy of the trained model, on the CPU. Setting it stores an untrained one.

        Raises:
            SnapshotError: If its run has not finished.
        """
        files = self.files
        weights = next((name for name in ("final_state", "init_state") if name in files), None)
        if weights is None or not {"model", "model_class"} & set(files):
            return None
        if weights == "init_state" and _documents.read_note(self._marker).get("run"):
            raise SnapshotError(
                f"The run in {self._path} has not finished, so it has no trained model yet. Resume "
                "it, or take its latest weights from a snapshot with `chainer-ext export`. Its "
                f"checkpoints are: {', '.join(self.checkpoints.files[-20:]) or 'none'}."
            )
        if self._allow_pickle:
            require_chainer()
        model = self._read("model") if "model" in files else self._build()
        if not conversion.is_link(model):
            raise SnapshotError(f"The model in {self._path} is a {type(model)}, not a link.")
        with Archive(self._file(weights)) as archive:
            # A class that builds only the predictor of the Classifier that was trained.
            wrapped = all(key.startswith(("predictor/", "_")) for key in archive.members)
            prefix = "predictor/" if wrapped and not hasattr(model, "predictor") else ""
            conversion.load_into(archive, {prefix: model}, self._allow_pickle)
        return model

    @model.setter
    def model(self, model: Link) -> None:
        if not conversion.is_link(model):
            raise TypeError(f"The model must be a chainer.Link, not {type(model).__name__}.")
        from chainer_ext._chainer import blueprint

        self(model=blueprint.of(model), init_state=model, model_structure=blueprint.text_of(model))

    @property
    def trained_model(self) -> Link | None:
        """The same as ``model`` once the run has finished, and ``None`` before."""
        return self.model if "final_state" in self else None

    @property
    def checkpoints(self) -> Checker:
        """The folder of checkpoints, which are read by id."""
        return Checker(os.path.join(self._path, "checkpoints"), allow_pickle=self._allow_pickle)

    def set_checkpoint(self, /, **named: object) -> None:
        """Store checkpoints by id: links, states, or dicts with a ``model_state``."""
        self.checkpoints._store(None, {id: _values.as_checkpoint(v) for id, v in named.items()})

    def __call__(self, /, handle: tuple[object, str] | None = None, **named: object) -> None:
        """Store values by name, each atomically.

        Args:
            handle: A writer of your own and its suffix, such as ``(joblib, ".pkl.z")``.
        """
        if handle is not None and not named:
            raise TypeError("Pass the values to store as name=value.")
        self._store(handle, named)

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise KeyError(name)
        if name == "describe":
            return _documents.read(self._file(name))
        if name == "training_info":
            return _history.read(self._file(name))
        if name == "model" and "model" in self and "init_state" in self:
            return self.model  # The file alone has no weights.
        return self._read(name) if _values.is_name(name) else None

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __repr__(self) -> str:
        return f"<Checker {self._path}: {', '.join(self.files) or 'empty'}>"

    @property
    def _marker(self) -> str:
        return os.path.join(self._path, _documents.MARKER)

    def _file(self, name: str) -> str:
        if name in JSON_FILES:
            return os.path.join(self._path, JSON_FILES[name])
        return _values.path_of(self._path, name)

    def _read(self, name: str) -> Any:
        path = self._file(name)
        written = scratch.redirect(path)
        return _values.read(written if os.path.exists(written) else path, self._allow_pickle)

    def _store(self, handle: Any, named: Mapping[str, Any]) -> None:
        if (folder := scratch.redirect(self._path)) != self._path:
            Checker(folder)._store(handle, named)
            return
        paths = {name: self._file(name) for name in named}  # One bad name, and nothing is written.
        if not isinstance(named.get("describe", {}), Mapping):
            raise TypeError(f"describe must be a dict, not {named['describe']!r:.80}.")
        if "model" in named and not isinstance(named["model"], Pickled) and "init_state" in self:
            raise ValueError(
                f"In {self._path}, the name 'model' holds what Checker.model is rebuilt from. "
                "Choose another name, or replace the model with `checker.model = link`."
            )
        for name, value in named.items():
            if name in JSON_FILES:
                atomic.make_folder(self._path)
                if not os.path.exists(self._marker):
                    _documents.write_note(self._marker, finished_at=None)
                (_documents.write if name == "describe" else _history.replace)(paths[name], value)
            elif handle is None:
                _values.write(paths[name], value)
            else:
                _values.write_with(handle, self._path, name, value)

    def _build(self) -> Any:
        build, given = self.model_class, self.model_params
        if isinstance(given, Mapping):
            return build(**given)
        if isinstance(given, (list, tuple)):
            return build(*given)
        return build() if given is None else build(given)


def folder_of(path: str | os.PathLike[str] | None) -> str:
    return local_path((os.path.basename(os.getcwd()) or "model") if path is None else path)


def claim(path: str, announce: Callable[[str], object] = lambda folder: None) -> str:
    """Make the first free ``path@N``, calling ``announce`` before each attempt."""
    atomic.make_folder(os.path.dirname(path))
    for number in itertools.count(1):
        folder = f"{path}@{number}"
        if not os.path.lexists(folder):
            announce(folder)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)  # Of several that try at once, one succeeds.
                break
    atomic.sync_folder(os.path.dirname(path))
    return folder


def _require_state(value: object) -> object:
    state = conversion.at_root(value)
    if state is None:
        raise TypeError(f"A state is a link, or a dict of arrays by key; not {value!r:.80}.")
    return state


def _counting_order(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]
