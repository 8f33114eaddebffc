import re
from pathlib import Path

import jaggraph

LAYERS = "_errors _offsets _hashing _jit _workers _expressions _recipe _order _disk _sources _tables "
LAYERS += "_migrations _respelling _prepare _cache _scan _neighbors _collate _loader _lightning "
LAYERS += "_predictions _serve _arrays _datamodule plot models _cli _train"


def test_imports_run_one_way():
    root, order = Path(jaggraph.__file__).parent, LAYERS.split()
    for number, layer in enumerate(order):
        paths = [*root.glob(f"{layer}.py"), *root.glob(f"{layer}/**/*.py")]
        assert paths, layer
        for path in paths:
            imported = re.findall(r"(?:from|import) jaggraph\.(\w+)", path.read_text())
            assert set(imported) <= set(order[: number + 1]), path
