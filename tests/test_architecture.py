"""Imports point one way, and nothing heavy is imported before it is needed."""

import ast
import re
from pathlib import Path

import chainer_ext
import harness

PACKAGE = Path(chainer_ext.__file__).parent
# A part may import those in lower layers, and none in its own.
LAYERS = [
    {"_log", "_compat"},
    {"_fs"},
    {"_npz"},
    {"_store"},
    {"_mpi", "_mirror"},
    {"_state"},
    {"_engine"},
    {"_steering", "_launch", "_inspect"},
    {"_chainer"},
    {"manager", "serializers", "order_sampler", "commands", "snapshotter", "persist", "hooked"},
    {"demo", "iterators"},
    {"_attach"},
    {"_check"},
    {"cli"},
    {"__main__"},
]
WITHOUT_CHAINER = {
    "_mirror",
    "_fs",
    "_npz",
    "_store",
    "_mpi",
    "_state",
    "_engine",
    "_steering",
    "_launch",
    "_inspect",
    "_attach",
    "cli",
}


def imports(for_types=True):
    """Yield each part of the package, a file of it, and a module that the file imports."""
    for path in PACKAGE.rglob("*.py"):
        part = Path(path.relative_to(PACKAGE).parts[0]).stem
        tree = ast.parse(path.read_text(encoding="utf-8"))
        if not for_types:
            tests = [(node, getattr(node, "test", None)) for node in tree.body]
            tree.body = [node for node, test in tests if getattr(test, "id", "") != "TYPE_CHECKING"]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((part, path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((part, path, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_one_way():
    layer = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    upward = [
        (str(path), module)
        for part, path, module in imports()
        if part != "__init__" and module.startswith("chainer_ext.")
        for target in [module.split(".")[1]]
        if target != part and layer.get(target, -1) >= layer[part]
    ]
    assert upward == []


def test_no_file_imports_itself_by_way_of_others():
    """An object may name its owner's class in an annotation, as the engine's members do."""
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).replace(
            ".__init__", ""
        ): path
        for path in PACKAGE.rglob("*.py")
    }
    needs = {path: set() for path in files.values()}
    for _, path, module in imports(for_types=False):
        target = files.get(module) or files.get(module.rpartition(".")[0])
        if target is not None:
            needs[path].add(target)
    # Drop each file that imports none of the rest, or that none of them imports. Cycles remain.
    while True:
        imported = set().union(*needs.values())
        rest = {
            path: need for path, need in needs.items() if path in imported and need & set(needs)
        }
        if rest == needs:
            break
        needs = rest
    assert sorted(map(str, needs)) == []


def test_the_core_and_the_command_line_never_import_chainer():
    found = [
        (str(path), module)
        for part, path, module in imports()
        if part in WITHOUT_CHAINER
        and (module.split(".")[0] in ("chainer", "chainermn") or "._chainer" in module)
    ]
    assert found == []


def test_type_checkers_see_each_public_name_where_it_is_loaded_from():
    declared = {module for part, _, module in imports() if part == "__init__"} - {"importlib"}
    loaded = {f"chainer_ext.{module}.{name}" for name, module in chainer_ext._MODULES.items()}
    assert declared == loaded
    assert chainer_ext.__all__ == sorted(chainer_ext._MODULES)
    assert (PACKAGE / "py.typed").exists()


def test_importing_the_package_imports_nothing_else(tmp_path):
    source = "before = {*sys.modules}; import chainer_ext; print({*sys.modules} - before)"
    process = harness.start_script(tmp_path, source)
    process.wait(0)
    assert process.output == "{'chainer_ext'}\n"


def test_only_chainers_subclasses_need_chainer_to_be_imported(tmp_path):
    names = ", ".join(sorted(set(chainer_ext.__all__) - {"CommandsExtension", "SeededIterator"}))
    source = f"from chainer_ext import {names}\nassert 'chainer' not in sys.modules"
    harness.start_script(tmp_path, source).wait(0)
    assert all(callable(getattr(chainer_ext, name)) for name in chainer_ext.__all__)


def test_a_single_process_on_the_cpu_does_not_start_mpi(tmp_path):
    source = """
import job, chainer_ext
before = set(sys.modules)
trainer = job.build("result", epochs=1)
trainer.extend(chainer_ext.CommandsExtension())
with chainer_ext.Manager("job", trainer) as manager:
    manager.resume()
    trainer.run()
assert not [name for name in set(sys.modules) - before if name.startswith(("mpi4py", "cupy"))]
assert "mpi4py.MPI" not in sys.modules
"""
    harness.start_script(tmp_path, source).wait(0)


def test_each_file_that_the_architecture_page_names_exists():
    page = (Path(__file__).parents[1] / "docs/architecture.rst").read_text(encoding="utf-8")
    names = [name for name in re.findall(r"``([\w/]+\.py)``", page) if "tests/" not in name]
    assert len(names) > 20
    assert [name for name in names if not (PACKAGE / name).is_file()] == []
