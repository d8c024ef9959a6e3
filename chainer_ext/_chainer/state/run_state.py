"""The one list of parts, for every loop. Chainer is imported only if the script has done so."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, Callable, Container, Mapping

from chainer_ext._chainer import conversion
from chainer_ext._chainer.state.data import DataState
from chainer_ext._engine.loop import LoopState, Progress, Resharder
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._npz.arrays import is_array
from chainer_ext._state import origin, pytorch, stateful, walk
from chainer_ext._state.arguments import Arguments
from chainer_ext._state.baseline import Baseline, kind_of
from chainer_ext._state.changes import Changes
from chainer_ext._state.gaps import Gaps
from chainer_ext._state.holders import Holder, Kind, Role
from chainer_ext._state.set_up import WEIGHTS, Groups, SetUp
from chainer_ext._state.stateful import Notes, Stateful
from chainer_ext._state.streams import Streams

if TYPE_CHECKING:
    from chainer_ext._chainer.state.chainer_parts import ChainerParts
    from chainer_ext._chainer.state.gradients import Gradients


class RunState(LoopState):
    """The tracked objects, all else that the loop can reach, and the random generators.

    A loop with objects of its own, as a trainer has, overrides `roots` and the three after it.

    Args:
        prefix: The start of the keys of tracked arrays.
        needs_all: Refuse a snapshot that lacks one of the tracked objects.
        is_plain_loop: Whether the script may go on setting up after the first safe point.

    Attributes:
        tracked: What the script has passed to ``track``, by name.
        first_parts: The loop's own parts that are restored first, by path.
        more_parts: Those that are restored last.
        gradients: The watches on the gradients of the loop's own optimizers, by name.
        set_up: The part for what the script sets after its resume.
        chainer: The parts for Chainer's objects, once the script has imported it.
    """

    def __init__(
        self, prefix: str = "", needs_all: bool = False, is_plain_loop: bool = False
    ) -> None:
        self.prefix, self.needs_all, self.is_plain_loop = prefix, needs_all, is_plain_loop
        self.tracked: dict[str, Any] = {}
        self.first_parts: dict[str, Stateful] = {}
        self.more_parts: dict[str, Stateful] = {}
        self.gradients: dict[str, Gradients] = {}
        self.seeds_cuda = False
        self.observe: Callable[[], bool] = bool
        self._arguments = Arguments()
        self.forget_script()

    def forget_script(self) -> None:
        """Have the next `note_script` start from nothing."""
        self.chainer: ChainerParts | None = None
        self.baseline = Baseline()
        self.changes = Changes(
            self.baseline, self.prefix, self._parameters, self.needs_all, Gaps(self.is_plain_loop)
        )
        self.data = DataState(self.changes, self.old_roots)
        self.set_up = SetUp(self._settable)
        self._plain_weights: list[Holder] = []
        self._is_noted = False

    def roots(self) -> dict[Role, dict[str, Any]]:
        """Return, by name, the loop's own objects and its data."""
        return {}

    def iterators(self) -> dict[str, Any]:
        """Return the loop's own iterators, by name."""
        return {}

    def own_optimizers(self) -> Mapping[str, Any]:
        """Return the loop's own optimizers as they are now, by name."""
        return {}

    def saved_by_loop(self) -> list[Any]:
        """Return the objects whose ``serialize`` one of the loop's own parts calls."""
        return []

    def old_roots(self) -> dict[str, Any]:
        """Return further starts of the paths in a snapshot of release 0828f19 or before."""
        return self.chainer.old_roots() if self.chainer else {}

    def track(self, objects: Mapping[str, object]) -> None:
        for name, obj in objects.items():
            if name in self.tracked or not name.isidentifier():
                raise ValueError(f"The name {name!r} is tracked already, or is not an identifier.")
            if walk.is_a(obj, "chainer", "Trainer", "Updater"):
                raise TypeError(f"{name} is saved with all that it holds, and needs no track().")
            pytorch.require_trackable(name, obj)
            unfit = None, Kind.CONSTANT, Kind.FUNCTION, Kind.CLASS
            if not isinstance(obj, tuple) and kind_of(obj) in unfit:
                raise TypeError(
                    f"{name} is of type {type(obj).__name__}, which cannot be restored in place. "
                    f"Keep it in a dict, as state[{name!r}], and call track(state=state)."
                )
        self.tracked.update(objects)

    def note_script(self, allow_pickle: bool | None = None) -> None:
        if allow_pickle is not None:
            self.changes.pickle_is_allowed = allow_pickle
        is_first, self._is_noted = not self._is_noted, True
        if is_first and sys.modules.get("chainer") is not None:
            from chainer_ext._chainer.state.chainer_parts import ChainerParts

            self.chainer = ChainerParts(
                self.baseline, self.changes, self.data, self.saved_by_loop, self.is_plain_loop
            )
        roots = {Role.TRACKED: self.tracked if is_first else {}, **self.roots()}
        self.baseline.add(roots, self.chainer.parameter_objects() if self.chainer else ())
        if self.chainer is not None:
            self.chainer.note(self.prefix, self.needs_all, self.iterators(), self.own_optimizers)
        self.changes.first_values.note_new_holders()
        self.data.note_script()
        if is_first:
            arrays = self.baseline.of_kind(Kind.ARRAY, Role.TRACKED).items()
            paths = [path for path, array in arrays if _may_be_weights(array)]
            self._plain_weights = [self.baseline.holders[path] for path in paths]
            held = self.chainer.held_links() if self.chainer else {}
            self._origin = origin.Origin({**conversion.weights_of(held), **self.weights()})

    def parts(self) -> Mapping[str, Stateful]:
        if not self._is_noted:
            self.note_script()
        chainer = self.chainer
        return {
            **self.first_parts,
            **({"tracked/chainer": chainer.tracked} if chainer else {}),
            "tracked/values": self.changes,
            **self.middle_parts(),
            **(chainer.parts() if chainer else {}),
            "data": self.data,
            "streams": Streams(self.baseline, self.gaps),
            "arguments": self._arguments,
            "origin": self._origin,
            "set_up": self.set_up,
            **self.more_parts,
            "gaps": self.gaps,
        }

    def middle_parts(self) -> Mapping[str, Stateful]:
        """Return the loop's own parts that draw random numbers or follow its changed values."""
        return {}

    def upgrade(self, document: dict[str, Any]) -> None:
        pass

    def resharder(self, ranks: Ranks) -> Resharder:
        from chainer_ext._chainer.resharding import StateResharder

        return StateResharder(self, ranks)

    def keyed_iterators(self) -> dict[str, tuple[str, Any]]:
        """Return, by name, each iterator of the training with the start of its keys."""
        found = self.chainer.tracked.iterators if self.chainer else {}
        return {path: (f"{self.prefix}{path}/", iterator) for path, iterator in found.items()}

    def begin(self, document: Mapping[str, Any], notes: Notes) -> None:
        self.note_script()
        if self.chainer is not None:
            self.chainer.start()
        if document:
            stateful.restore_again(self.parts(), document, notes)
        if self.chainer is not None:
            self.chainer.begin(notes)
            self.seeds_cuda, self.observe = self.chainer.cuda is not None, self.chainer.observe

    def reseed(self, progress: Callable[[], Progress]) -> None:
        if self.chainer is not None and self.chainer.cuda is not None:
            self.chainer.cuda.reseed(progress().iteration)

    @property
    def gaps(self) -> Gaps:
        return self.changes.gaps

    def note_result(self, files: list[str]) -> None:
        origin.note_result(self.weights(), files)

    def close(self) -> None:
        if self.chainer is not None:
            self.chainer.close()

    def optimizers(self) -> dict[str, Any]:
        """Return the tracked optimizers by path, without ChainerMN's wrappers."""
        found = {
            path: getattr(obj, "actual_optimizer", obj)
            for kind in (Kind.SERIALIZABLE, Kind.STATE_DICT, Kind.INSTANCE)
            for path, obj in self.baseline.of_kind(kind, Role.TRACKED).items()
        }
        return {
            path: obj
            for path, obj in found.items()
            if hasattr(obj, "hyperparam") or pytorch.is_a(obj, "optim.Optimizer")
        }

    def hooks(self, optimizer: object) -> Mapping[str, object]:
        return conversion.hooks_of(optimizer)

    def links(self) -> dict[str, Any]:
        """Return the links whose parameters are the weights, by the start of their keys."""
        links = self.chainer.tracked.links if self.chainer else {}
        return {f"{self.prefix}{path}/": link for path, link in links.items()}

    def weights(self) -> dict[str, Any]:
        """Return, by key, the links' weights or, with no link, the plain arrays and tensors."""
        if links := self.links():
            return conversion.weights_of(links)
        arrays = {self.prefix + it.path: it.present() for it in self._plain_weights}
        return {key: it for key, it in arrays.items() if is_array(it) or pytorch.is_tensor(it)}

    def shared_keys(self) -> list[str]:
        """Return the keys that all ranks must agree on. Their batch statistics may differ."""
        links = self.links().items()
        keys = [at + name[1:] for at, link in links for name, _ in link.namedparams()]
        keys = keys or [
            key for key, it in self.weights().items() if pytorch.is_a(it, "nn.Parameter")
        ]
        return keys or list(self.weights())

    def weight_keys(self, own_keys: Container[str]) -> Callable[[str], bool]:
        return set(self.weights()).__contains__

    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights().values())

    def has_finite_weights(self) -> bool:
        return all(map(conversion.is_finite_on_device, self.weights().values()))

    def _settable(self) -> Groups:
        groups: dict[str, Callable[[], Mapping[Any, Any]]] = {WEIGHTS: self._trained}
        for name, optimizer in {**self.own_optimizers(), **self.optimizers()}.items():
            groups[f"{name}'s "] = functools.partial(self._settings_of, optimizer)
        for name, (_, iterator) in self.keyed_iterators().items():
            groups[f"the position of {name}"] = functools.partial(_position_of, iterator)
        for path, holder in self.baseline.holders.items():
            has_names = holder.kind in (Kind.MAPPING, Kind.INSTANCE, Kind.SERIALIZABLE)
            if has_names and not (holder.is_bulk or holder.role is Role.DATA):
                groups[f"{path}."] = holder.named_values
        return {**groups, "chainer.": self.chainer.config} if self.chainer else groups

    def _trained(self) -> Mapping[str, Any]:
        watches = [
            *self.gradients.values(),
            *(self.chainer.tracked.gradients if self.chainer else ()),
        ]
        carried = {
            f"the gradients of optimizer {n}": it.first_carried() for n, it in enumerate(watches)
        }
        return {**self.weights(), **carried}

    def _settings_of(self, optimizer: Any) -> Mapping[str, Any]:
        values = getattr(optimizer, "hyperparam", {})
        values = values if isinstance(values, dict) else getattr(values, "get_dict", dict)()
        values = {**values, **{f"hook {name}": True for name in self.hooks(optimizer)}}
        if conversion.is_link(getattr(optimizer, "target", None)):
            rules = (param.update_rule for param in optimizer.target.params())
            frozen = [not (rule and rule.enabled) for rule in rules]
            values.update({"count of updates": optimizer.t, "frozen parameters": bytes(frozen)})
        return values

    def _parameters(self) -> Mapping[str, Any]:
        return self.chainer.parameters() if self.chainer else {}


def _position_of(iterator: Any) -> Mapping[str, Any]:
    return {"": repr([getattr(iterator, name, None) for name in ("epoch", "current_position")])}


def _may_be_weights(array: Any) -> bool:
    """A best loss may well start as infinity, and a table of results as NaN."""
    is_number = all(length == 1 for length in array.shape)
    is_parameter = pytorch.is_a(array, "nn.Parameter")
    return (is_parameter or not is_number) and conversion.is_finite_on_device(array)
