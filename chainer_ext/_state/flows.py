"""Which variables a piece of the script's source computes from which, and which it carries over.

A variable is a name, or an attribute of ``self``. What it holds counts as part of it.
"""

from __future__ import annotations

import ast
import functools
from typing import AbstractSet, Any, Iterable, Iterator, NamedTuple

from chainer_ext._state import source

STEERING = "<steering>"  # The target of what ends a loop, cuts a round short, or is differentiated.
COPIES = ("copyparams", "load_state_dict", "load_npz")
_OVERWRITING = (
    *COPIES[:2],
    "fit",
    "fit_transform",
    "reset",
)  # These leave nothing of their object's state.
_CONSUMERS = ("next", "shuffle")  # These change their argument.
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)


class Flow(NamedTuple):
    """An assignment or a call, which may change its targets.

    Attributes:
        conditions: The variables that decide whether it runs.
        sources: Those, and the ones that it reads.
        called: The name of the function or the method, if it is a call.
        arguments: The variables that it is given as they are.
        operands: Those that its other arguments are computed from.
    """

    node: Any
    conditions: AbstractSet[str]
    sources: AbstractSet[str]
    targets: AbstractSet[str]
    called: str = ""
    arguments: AbstractSet[str] = frozenset()
    operands: AbstractSet[str] = frozenset()

    @property
    def line(self) -> int:
        return int(self.node.lineno)


class Uses(NamedTuple):
    """What a loop does with its variables.

    Attributes:
        carried: A round may read these before it has assigned them.
        assigned: These get other values, and not only on their first use.
        changed: These may change in place, and not as a buffer or a cache does, by ``x[i] = ...``.
        renewed: Every round assigns these.
    """

    carried: set[str]
    assigned: set[str]
    changed: set[str]
    renewed: set[str]


@functools.lru_cache(maxsize=256)
def of(node: ast.AST) -> list[Flow]:
    """Return the flows in a function, a module or a statement, but not in the functions within."""
    return list(_flows(node, frozenset()))


@functools.lru_cache(maxsize=256)
def uses_in(loop: source.Loop) -> Uses:
    carried = names(source.header(loop))
    own = names(loop.target) if isinstance(loop, ast.For) else set()
    renewed = _follow(loop.body, own, carried)
    plain = (it for node in ast.walk(loop) if isinstance(node, ast.Assign) for it in node.targets)
    filled = _roots(it for it in plain if isinstance(it, ast.Subscript) and not texts(it.slice))
    targets = {name for flow in of(loop) for name in flow.targets}
    changed = targets - filled - set(map(variable, _stored(loop)))
    return Uses(carried & _named_elsewhere(loop), _assigned(loop), changed, renewed)


def spread(known: AbstractSet[str], steps: Iterable[tuple[AbstractSet[str], ...]]) -> set[str]:
    """Return ``known`` and all that it leads to. A step leads from any of its first to its last."""
    found, steps = set(known), list(steps)
    while more := {name for at, to in steps if not found.isdisjoint(at) for name in to} - found:
        found |= more
    return found


def variable(node: ast.AST) -> str | None:
    """Return the name of a variable, and ``None`` for any other expression."""
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def names(node: ast.AST) -> set[str]:
    """Return the variables in an expression or a statement."""
    if name := variable(node):
        return {name}
    found = {name for child in ast.iter_child_nodes(node) for name in names(child)}
    for part in getattr(node, "generators", ()):  # A comprehension has variables of its own.
        found -= names(part.target)
    return found - {it.arg for it in node.args.args} if isinstance(node, ast.Lambda) else found


@functools.lru_cache(maxsize=1024)
def texts(node: ast.AST) -> set[str]:
    """Return the strings and keywords in some code, which may be the keys of a dict."""
    found = (
        it.arg if isinstance(it, ast.keyword) else getattr(it, "value", 0) for it in ast.walk(node)
    )
    return {it for it in found if isinstance(it, str)}


def _flows(node: ast.AST, conditions: AbstractSet[str]) -> Iterator[Flow]:
    if isinstance(node, (ast.If, ast.While)):
        conditions = conditions | names(node.test)
    elif isinstance(node, ast.For):
        conditions = conditions | names(node.iter)
        yield Flow(node, conditions, conditions, names(node.target))
    elif isinstance(node, (ast.Break, ast.Continue, ast.Return)):
        yield Flow(node, conditions, conditions, {STEERING})
    elif isinstance(node, _ASSIGNMENTS) and node.value is not None:
        yield Flow(node, conditions, conditions | names(node), _roots(_stored(node)))
    elif isinstance(node, ast.Call):
        called, given = source.name_of_call(node), [*node.args, *(k.value for k in node.keywords)]
        changed = _roots([node.func, *(node.args[:1] if called in _CONSUMERS else ())])
        changed |= {STEERING} if called == "backward" else set()
        arguments = set(filter(None, map(variable, given)))
        operands = {name for it in given if not variable(it) for name in names(it)}
        yield Flow(
            node, conditions, conditions | names(node), changed, called or "", arguments, operands
        )
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, source.SCOPES):
            yield from _flows(child, conditions)


def _assigned(node: ast.AST) -> set[str]:
    if name := variable(node):
        return {name} if isinstance(getattr(node, "ctx", None), ast.Store) else set()
    if isinstance(node, (*source.SCOPES, ast.comprehension)):
        return set()
    if isinstance(node, ast.If) and _tests_for_none(node.test):
        first, other = (set().union(*map(_assigned, it)) for it in (node.body, node.orelse))
        return (first - names(node.test)) | other
    return {name for child in ast.iter_child_nodes(node) for name in _assigned(child)}


def _named_elsewhere(node: ast.AST) -> set[str]:
    """Return the variables outside any block such as ``if run.iteration == 500 and not tried:``.

    A flag there matters in no later step. It is meant to stay as it is when the run goes back.
    """
    if isinstance(node, ast.If) and _picks_one_step(node.test):
        return set().union(*map(_named_elsewhere, node.orelse))
    name = variable(node)
    return {name} if name else set().union(*map(_named_elsewhere, ast.iter_child_nodes(node)))


def _picks_one_step(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return isinstance(test.op, ast.And) and any(map(_picks_one_step, test.values))
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)):
        return False
    return getattr(test.left, "attr", getattr(test.left, "id", "")).endswith("iteration")


def _tests_for_none(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is)


def _follow(statements: list[ast.stmt], known: set[str], read: set[str]) -> set[str]:
    """Add to ``read`` what they may read that is not ``known``. Returns what is known then."""
    for node in statements:
        if isinstance(node, source.SCOPES):
            continue
        blocks = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
        own = [it for it in ast.iter_child_nodes(node) if not isinstance(it, ast.stmt)]
        written = set() if isinstance(node, ast.AugAssign) else set().union(*map(_assigned, own))
        calls = (it for part in own for it in ast.walk(part) if isinstance(it, ast.Call))
        known = known | _roots(it.func for it in calls if source.name_of_call(it) in _OVERWRITING)
        used = (it for it in own if not _assigned(it) or isinstance(node, ast.AugAssign))
        read |= set().union(*map(names, used)) - known
        known = known | written
        first, second, last = (_follow(block, known, read) for block in blocks)
        known = first & second if isinstance(node, ast.If) else first | second | last
    return known


def _stored(node: ast.AST) -> Iterator[ast.AST]:
    return (it for it in ast.walk(node) if isinstance(getattr(it, "ctx", None), ast.Store))


def _roots(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the variables that expressions such as ``a.b[0].c()`` begin with."""
    found = set()
    for node in nodes:
        while not variable(node) and isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
            node = node.func if isinstance(node, ast.Call) else node.value
        found.add(variable(node) or "")
    return found - {""}
