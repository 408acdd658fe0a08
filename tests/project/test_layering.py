"""A call goes one way: front end, core, device. So do the imports."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import ndnn

ROOT = Path(ndnn.__file__).parent
DEVICES = "ndnn._cpu", "ndnn._cuda"
CORE = "ndnn._core"
DEVICE_CHOOSER = "ndnn._core.arrays"


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path for path in [*ROOT.rglob("*.pyi"), *ROOT.rglob("*.py")]}


def packages_of(name):
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


def imports_of(name):
    """The modules of ndnn that a module names anywhere, in a function or for type checkers too."""
    path = SOURCES[name]
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                found.add(submodule if submodule in SOURCES else source)
    found &= SOURCES.keys()
    packages = {package for module in found for package in packages_of(module)}  # an import runs those first
    return found | (packages - {name, *packages_of(name)})


@pytest.fixture(scope="module")
def imports():
    return {name: imports_of(name) for name in SOURCES if name.startswith((CORE, *DEVICES))}


def test_only_one_module_of_the_core_knows_the_devices(imports):
    core = [name for name in imports if name.startswith(CORE)]
    assert [name for name in core if any(each.startswith(DEVICES) for each in imports[name])] == [DEVICE_CHOOSER]


def test_nothing_below_the_front_end_imports_it(imports):
    assert set().union(*imports.values()) <= imports.keys()


@pytest.mark.parametrize("package", DEVICES)
def test_a_device_reaches_neither_the_other_nor_their_chooser(imports, package):
    reached = {name for name in imports if name.startswith(package)}
    while more := set().union(*(imports[name] for name in reached)) - reached:
        reached |= more
    assert DEVICE_CHOOSER not in reached
    assert all(name.startswith((CORE, package)) for name in reached)


def test_no_imports_go_in_a_circle(imports):
    order = graphlib.TopologicalSorter(imports).static_order()  # raises CycleError, which names the circle
    assert sorted(order) == sorted(imports)
