"""The kinds of value that a run's state needs beyond those of ``tree``.

They are references to the objects that the script made, views, generators, variables, tensors,
and instances of the script's own classes. Decoding runs none of the file's code unless the user
has allowed pickles.
"""

from __future__ import annotations

import collections
import datetime
import enum
import functools
import io
import pathlib
import pickle
import re
import sys
import types
from typing import Any, Callable, Generic, Iterable, Mapping

import numpy

from chainer_ext._npz import cuda
from chainer_ext._state import closures, columns, generators, pytorch, walk
from chainer_ext._store import tree
from chainer_ext._store.record import PREFIX

VALUES = PREFIX + "tracked/"
PICKLE = VALUES + "pickle"

# These cannot change, so one that the script has made stays the script's.
CONSTANTS = (
    *(enum.Enum, pathlib.PurePath, re.Pattern, range, slice, numpy.dtype, numpy.ufunc),
    *(datetime.date, datetime.timedelta),
)
# Besides the script's own, the code that a file may name. None of it touches the outside world.
_HARMLESS_MODULES = (
    *("chainer.functions.", "chainer.reporter", "chainer.training.triggers."),
    *("chainer.optimizer_hooks.", "chainer.distribution", "chainer.dataset.dataset_mixin"),
    *(f"chainer.datasets.{it}_dataset" for it in ("concatenated", "sub", "transform", "tuple")),
)
_HARMLESS_CLASSES = (int, float, list, dict, set, collections.deque, types.SimpleNamespace)
BUFFERS = (io.BytesIO, io.StringIO)
_IS_SUBCLASSABLE = 1 << 10  # A flag of types. Built-in iterators and generators lack it.
_IMMUTABLE: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    range: lambda it: (it.start, it.stop, it.step),
    slice: lambda it: (it.start, it.stop, it.step),
    datetime.timedelta: lambda it: (it.days, it.seconds, it.microseconds),
    datetime.datetime: lambda it: (*it.timetuple()[:6], it.microsecond),
    pathlib.PosixPath: lambda it: (str(it),),
}


class StateEncoder(columns.ColumnEncoder):
    """Encodes the values of one snapshot. Small arrays of one shape share a member.

    Args:
        paths: Returns, by id, the paths of the objects to refer to, and not to encode.
        unknown: Called with a value that has no outline, and its path. It returns the path to
            refer to it by, or ``None`` to have it pickled.

    Attributes:
        names: By path, the keys of the arrays that are to be members of their own.
        referred: The paths that were referred to.
        pickled: Where the values are that need a pickle, with their types.
    """

    def __init__(
        self,
        arrays: tree.Arrays,
        paths: Callable[[], Mapping[int, str]],
        unknown: Callable[[Any, str], str | None],
    ) -> None:
        super().__init__(arrays)
        self.names: dict[str, str] = {}
        self.referred: set[str] = set()
        self.pickled: list[str] = []
        self._find_paths = paths
        self._unknown = unknown
        self._members = {id(array): key for key, array in arrays.items()}
        self._objects: list[object] = []
        self._pools: dict[tuple[Any, ...], tuple[int, list[Any]]] = {}

    @functools.cached_property
    def _paths(self) -> Mapping[int, str]:
        return self._find_paths()

    def encode_object(self, value: Any, key: str) -> Any:
        if id(value) in self._paths:
            return self._refer(self._paths[id(value)])
        if type(value) in (set, bytearray) and self.number_of(value) is None:
            outline = super().encode_object(value, key)
            self.numbered(value)
            return {"numbered": outline}
        return super().encode_object(value, key)

    def encode_other(self, value: Any, key: str) -> Any:
        kind = type(value)
        if pytorch.is_tensor(value):
            array = pytorch.to_array(self.numbered(value))
            return {"tensor": [self.add(array, key), pytorch.describe(value)]}
        if kind in generators.KINDS or pytorch.is_a(value, "Generator"):
            state = generators.get_state(self.numbered(value))
            return {"generator": [kind.__name__, self.encode(state, key)]}
        if kind in _IMMUTABLE and getattr(value, "tzinfo", None) is None:
            return {"immutable": [kind.__name__, self.encode(_IMMUTABLE[kind](value), key)]}
        if kind is getattr(sys.modules.get("chainer"), "Variable", None):
            # A variable's rank decides the order in which gradients are summed.
            array = self.encode(self.numbered(value).array, key)
            return {"variable": [array, value.rank, value.requires_grad]}
        if isinstance(value, numpy.dtype) and value.isbuiltin and not value.hasobject:
            return {"dtype": value.str}
        if isinstance(value, type) and issubclass(value, numpy.number) and value in walk.ATOMS:
            return {"scalar_type": numpy.dtype(value).str}
        if walk.is_a(value, "chainer", "Device"):
            return {"device": value.name}
        if is_buffer(value):
            return {"buffer": [kind.__name__, self.encode(read_buffer(self.numbered(value)), key)]}
        if kind is types.MethodType and (name := _name_of(value.__func__)):
            return {"method": [name, self.encode(value.__self__, key)]}
        is_partial = kind is functools.partial and not vars(value)
        if is_partial and (id(value.func) in self._paths or _name_of(value.func)):
            return {"partial": self.encode([value.func, value.args, value.keywords], key)}
        if isinstance(value, (type, types.FunctionType)) and (name := _name_of(value)):
            return {"named": name}
        if kind is types.FunctionType and (name := closures.name_of(value, self._paths)):
            held = closures.variables_of(self.numbered(value))
            state = [value.__defaults__, value.__kwdefaults__, held]
            return {"function": [name, self.encode(state, key)]}
        if kind is collections.defaultdict:
            factory = self.encode(self.numbered(value).default_factory, key)
            return {"defaultdict": [factory, self.encode_pairs(value, key)]}
        if name := self.class_name(kind):
            if isinstance(value, enum.Enum):
                return {"enum": [name, value.name]}
            if isinstance(value, tuple):
                return {"namedtuple": [*name, self.encode_all(list(value), key)]}
            held = walk.attributes(self.numbered(value))
            return {"instance": [name, tree.Encoder.encode_pairs(self, held, key)]}
        if (path := self._unknown(value, key)) is not None:
            return self._refer(path)
        self._objects.append(self.numbered(value))
        self.pickled.append(f"{key.rstrip('/0123456789')} ({kind.__name__})")
        return {"pickle": len(self._objects) - 1}

    def class_name(self, kind: Any) -> Any:
        is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
        if is_named_tuple and walk.lookup(kind.__module__, kind.__name__) is kind:
            return [kind.__module__, kind.__name__]
        if is_named_tuple or issubclass(kind, enum.Enum):
            return _name_of(kind)
        bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "typing")]
        return _name_of(kind) if is_plain_class(kind) and all(map(_name_of, bases)) else None

    def has_references(self, values: Iterable[object]) -> bool:
        return not self._paths.keys().isdisjoint(map(id, values))

    def add(self, array: Any, key: str) -> Any:
        if id(array) in self._members:
            return self._members[id(array)]
        if key in self.names:
            return super().add(array, self.names.pop(key))
        is_small = isinstance(array, numpy.ndarray) and array.nbytes <= columns.SMALL_BYTES
        sort = (array.dtype, array.shape) if is_small else (len(self._pools),)
        number, arrays = self._pools.setdefault(sort, (len(self._pools), []))
        arrays.append(array)
        return [number, len(arrays) - 1]

    def finish(self) -> None:
        """Add the members that many values share."""
        for number, arrays in self._pools.values():
            stacked = arrays[0][None] if len(arrays) == 1 else numpy.array(arrays, arrays[0].dtype)
            self.arrays[f"{VALUES}{number}"] = stacked
        if self._objects:
            self.arrays[PICKLE] = numpy.frombuffer(self._pickle(), numpy.uint8)

    def _refer(self, path: str) -> dict[str, str]:
        self.referred.add(path)
        return {"original": path}

    def encode_array(self, array: Any, key: str) -> dict[str, Any]:
        self.numbered(array)
        if not isinstance(array, numpy.ndarray):
            return {"cuda": [array.device.id, self.add(array, key)]}
        base: Any = array.base
        is_view = isinstance(base, numpy.ndarray) and id(base) in self._paths and array.size
        if is_view and base.flags.c_contiguous and base.dtype == array.dtype:
            offset, path = array.ctypes.data - base.ctypes.data, self._paths[id(base)]
            self.referred.add(path)
            return {"view": [path, array.shape, offset, array.strides]}
        # The order in memory decides the order of a sum, and so its last bits.
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return {"transposed": self.add(array.T, key)}
        return {"array": self.add(array, key)}

    def _pickle(self) -> bytes:
        from chainer_ext._store.pickling import Pickler  # Most saves never need it.

        paths, referred = self._paths, self.referred

        class ReferringPickler(Pickler):
            def persistent_id(self, obj: object) -> str | None:
                path = None if isinstance(obj, (type, types.FunctionType)) else paths.get(id(obj))
                referred.add(path or "")
                return path

        try:
            return ReferringPickler().dumps(self._objects)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"A tracked value cannot be saved ({error}). It is in {summary(self.pickled)}. "
                "Give its holder a state_dict and a load_state_dict method."
            ) from error


class StateDecoder(columns.ColumnDecoder):
    """Decodes what a `StateEncoder` wrote.

    Args:
        resolve: Returns the object at a path, or raises ``LookupError``.
        classes: Classes that the script is known to use.

    Attributes:
        references: How many references have been decoded so far.
        missing: The paths and names that this run lacks, in order. Each was decoded as ``None``.
    """

    def __init__(
        self, read: Callable[[str], Any], resolve: Callable[[str], Any], classes: Iterable[type]
    ) -> None:
        super().__init__(read)
        self.references = 0
        self.missing: list[str] = []
        self._resolve = resolve
        self._classes = {(kind.__module__, kind.__qualname__): kind for kind in classes}
        self._objects: list[Any] = []

    def unpickle(self) -> None:
        """Load the pickled values, which can run any code."""
        resolve = self._resolve

        class ReferringUnpickler(pickle.Unpickler):
            def persistent_load(self, path: str) -> Any:
                return resolve(path)

        self._objects = ReferringUnpickler(io.BytesIO(self.read(PICKLE))).load()

    def member(self, name: Any) -> Any:
        array = self.read(name if isinstance(name, str) else f"{VALUES}{name[0]}")
        return (array if isinstance(name, str) else array[name[1], ...]).copy()

    def find_class(self, name: Any) -> Any:
        found = self._named(name)
        if found is None:
            raise LookupError(f"the class {'.'.join(name)} is not defined")
        return found

    def decode_other(self, kind: str, content: Any) -> Any:
        if kind == "original":
            return self._original(content)
        if kind == "numbered":
            return self.numbered(self.decode(content))
        if kind == "view":
            base = self._original(content[0])
            view = (
                None if base is None else numpy.ndarray(content[1], base.dtype, base, *content[2:])
            )
            return self.numbered(view)
        if kind == "transposed":
            return self.numbered(self.member(content).T)
        if kind == "cuda":
            return self.numbered(_to_cuda(self.member(content[1]), content[0]))
        if kind == "tensor":
            return self.numbered(pytorch.rebuild(self.member(content[0]), content[1]))
        if kind == "pickle":
            return self.numbered(self._objects[content])
        if kind == "immutable":
            return {it.__name__: it for it in _IMMUTABLE}[content[0]](*self.decode(content[1]))
        if kind in ("dtype", "scalar_type"):
            return numpy.dtype(content) if kind == "dtype" else numpy.dtype(content).type
        if kind == "device":
            return sys.modules["chainer"].get_device(content)
        if kind == "named":
            return self._named(content)
        if kind == "function":
            return self._function(*content)
        if kind == "method":
            function, owner = self._named(content[0]), self.decode(content[1])
            return None if function is None or owner is None else types.MethodType(function, owner)
        if kind == "partial":
            function, args, keywords = self.decode(content)
            return None if function is None else functools.partial(function, *args, **keywords)
        if kind == "enum":
            return getattr(self._named(content[0]), "__members__", {}).get(content[1])
        if kind == "namedtuple":
            return tuple.__new__(self.find_class(content[:2]), self.decode_all(content[2]))
        if kind == "defaultdict":
            mapping = self.numbered(collections.defaultdict())
            mapping.default_factory = self.decode(content[0])
            return self.fill(mapping, content[1])
        if kind == "instance":
            made = self._named(content[0]) or types.SimpleNamespace
            instance = self.numbered(made.__new__(made))
            for name, value in self.decode_pairs(content[1]):
                object.__setattr__(instance, name, value)
            return instance
        number = len(self.seen)
        self.seen.append(None)
        self.seen[number] = self._decode_leaf(kind, content)
        return self.seen[number]

    def _decode_leaf(self, kind: str, content: Any) -> Any:
        if kind == "generator":
            state = self.decode(content[1])
            generator = generators.make(content[0], state)
            generators.set_state(generator, state)
            return generator
        if kind == "buffer":
            buffer = {it.__name__: it for it in BUFFERS}[content[0]]()
            write_buffer(buffer, self.decode(content[1]))
            return buffer
        if kind == "variable":
            variable = sys.modules["chainer"].Variable(
                self.decode(content[0]), requires_grad=content[2]
            )
            variable.node._rank = content[1]
            return variable
        return super().decode_other(kind, content)

    def _function(self, name: Any, state: Any) -> Any:
        function = self.numbered(closures.make(*name))
        defaults, keyword_defaults, held = self.decode(state)
        if function is None:
            self.missing.append(f"{name[0]}.{name[1]}")
        else:
            function.__defaults__, function.__kwdefaults__ = defaults, keyword_defaults
            closures.assign(function, held)
        return function

    def _original(self, path: str) -> Any:
        self.references += 1
        try:
            return self._resolve(path)
        except LookupError:
            self.missing.append(path)
            return None

    def _named(self, name: Any) -> Any:
        module, qualified = name
        found = self._classes.get((module, qualified)) or walk.lookup(module, qualified)
        if found is None and "<locals>" in qualified:
            found = self._classes[module, qualified] = _local_class(module, qualified)
        is_named_tuple = isinstance(found, type) and issubclass(found, tuple)
        if found is None or not (is_named_tuple or _name_of(found)):
            self.missing.append(f"{module}.{qualified}")
            return None
        return found


def unknown_in(value: Any, paths: Callable[[], Mapping[int, str]]) -> list[Any]:
    """Return the objects in a value that could be stored only as a pickle."""
    found: list[Any] = []

    def note(unknown: Any, key: str) -> str:
        found.append(unknown)
        return key

    StateEncoder({}, paths, note).encode(value, "")
    return found


def is_plain_class(kind: Any) -> bool:
    """Say whether an instance's attributes are all its state. A ``__new__`` may keep more."""
    # Before Python 3.9, every generic class has a `__new__`.
    has_no_new = kind.__new__ in (object.__new__, Generic.__new__) or kind is types.SimpleNamespace
    return has_no_new and bool(kind.__flags__ & _IS_SUBCLASSABLE)


def is_buffer(obj: Any) -> bool:
    """Say whether it is an open file in memory, and not one that stands for the console."""
    return type(obj) in BUFFERS and not obj.closed and obj not in (sys.stdout, sys.stderr)


def read_buffer(buffer: Any) -> list[Any]:
    """Return the contents and the position of a file in memory, or nothing once it is closed."""
    return [] if buffer.closed else list(buffer.__getstate__()[:-1])


def write_buffer(buffer: Any, state: list[Any]) -> None:
    """Give a file in memory what `read_buffer` returned."""
    if state and not buffer.closed:
        buffer.__setstate__((*state, None))


def summary(places: Iterable[str]) -> str:
    """Return the first few different places, for a message."""
    names = list(dict.fromkeys(places))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _name_of(code: Any) -> list[str] | None:
    """Return the module and the name of a class or a function, if a file may name it."""
    if not isinstance(code, (type, types.FunctionType)):
        return None
    module, name = str(code.__module__), code.__qualname__
    is_allowed = walk.is_own(module) or module.startswith(_HARMLESS_MODULES)
    is_local_class = isinstance(code, type) and "<locals>" in name
    if (is_allowed or code in _HARMLESS_CLASSES) and (
        is_local_class or walk.lookup(module, name) is code
    ):
        return [module, name]
    return None


def _local_class(module: str, name: str) -> Any:
    """Return the class of this name that a function defined last."""
    found, kinds = None, [object]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
        if (vars(kind).get("__module__"), kind.__qualname__) == (module, name):
            found = kind
    return found


def _to_cuda(array: Any, device: int) -> Any:
    count = cuda.device_count()
    if not count:
        return array
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(device if device < count else None):
        return cupy.asarray(array)
