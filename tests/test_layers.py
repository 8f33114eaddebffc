"""The boundaries that docs/architecture.md draws."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import jaggraph
from jaggraph import core

ROOT = Path(jaggraph.__file__).parent

# Each part may import only those before it.
CORE = [
    "_errors",
    "_offsets",
    "_hashing",
    "_workers",
    "_seeding",
    "_files",
    "_jit",
    "_expressions",
    "_settings",
    "_order",
    "_dataset",
    "_prepare",
    "_formats",
    "_neighbors",
    "_splits",
    "_state",
    "_respelling",
    "_batch",
    "_loader",
    "_arrays",
    "_datamodule",
]
PLUG_INS = ["_formats", "_neighbors"]
LAYERS = ["_outputs", "_apps", "models", "plot"]
DOORS = ["__init__", "__main__", "core", "configs"]


def part_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def files_of(parts):
    return [path for path in sorted(ROOT.rglob("*.py")) if part_of(path) in parts]


def imported(nodes):
    """Our own modules that those statements import, without the leading "jaggraph."."""
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                path = ROOT.parent.joinpath(*node.module.split("."), alias.name)
                is_module = path.is_dir() or path.with_suffix(".py").exists()
                modules.append(f"{node.module}.{alias.name}" if is_module else node.module)
    ours = [module for module in modules if module.split(".")[0] == "jaggraph"]
    return [module.removeprefix("jaggraph").removeprefix(".") for module in ours]


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def test_every_module_has_its_place():
    assert {part_of(path) for path in ROOT.rglob("*.py")} <= {*CORE, *LAYERS, *DOORS}


def test_no_modules_import_each_other():
    imports = {}
    for path in files_of([*CORE, *LAYERS]):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        # A package lists its modules' names, and those modules import each other through the package.
        at_top = imported(ast.parse(path.read_text()).body)
        imports[module] = [other for other in at_top if not module.startswith(f"{other}.")]
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()  # It raises for a cycle.


def test_the_core_imports_only_what_is_below_it():
    for path in files_of(CORE):
        part = part_of(path)
        below = CORE[: CORE.index(part) + 1]
        for module in imported(nodes_of(path)):
            assert module.split(".")[0] in below, f"{path} imports {module}"


def test_the_core_enters_a_plug_in_by_its_door():
    for path in files_of(CORE):
        for module in imported(nodes_of(path)):
            part = module.split(".")[0]
            if part in PLUG_INS and part != part_of(path):
                assert module == part, f"{path} imports {module}"


def test_a_layer_imports_only_public_names_and_the_interface():
    for path in files_of(LAYERS):
        for module in imported(nodes_of(path)):
            is_own = module.split(".")[0] == part_of(path)
            assert is_own or module in ("", "core", "models"), f"{path} imports {module}"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_no_private_attribute_of_the_core(layer):
    def private_attributes(parts, context):
        nodes = [node for path in files_of(parts) for node in nodes_of(path)]
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and context(node)}
        return {name for name in names if name.startswith("_") and not name.startswith("__")}

    def may_be_of_the_core(node):
        return not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls", "torch"))

    assert not private_attributes([layer], may_be_of_the_core) & private_attributes(CORE, lambda node: True)


def test_the_interface_has_just_what_the_layers_use_and_the_types_agree():
    typed = {}
    for node in nodes_of(ROOT / "core.py"):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaggraph."):
            typed |= {alias.name: node.module.removeprefix("jaggraph.") for alias in node.names}
    assert typed == core._HOMES

    used = set()
    for path in files_of(LAYERS):
        for node in nodes_of(path):
            if isinstance(node, ast.ImportFrom) and node.module == "jaggraph.core":
                used.update(alias.name for alias in node.names)
    assert used == typed.keys()


def test_an_epoch_loads_no_layer():
    code = f"""
import sys, awkward as ak, jaggraph
data = jaggraph.EventDataModule(train=ak.Array({{"a": [[1.0], [2.0]]}}), nodes={{"x": ["a"]}}, batch_size=1)
assert len(list(data.train_dataloader())) == 2
print([name for name in {LAYERS} if f"jaggraph.{{name}}" in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
