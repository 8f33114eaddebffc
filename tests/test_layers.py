import re
from graphlib import TopologicalSorter
from pathlib import Path

import jaggraph


def test_imports_run_one_way():
    root = Path(jaggraph.__file__).parent
    imports = {}
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        imports[module] = re.findall(r"^from jaggraph\.([\w.]+) import", path.read_text(), re.MULTILINE)
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()  # raises for a cycle
