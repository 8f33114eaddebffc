import re
from pathlib import Path

import jaggraph

LAYERS = "_errors _jit _workers _recipe _order _read _migrations _program _prepare _scan _neighbors _batch "
LAYERS += "_cache _loader _lightning _writer _serve _arrays _datamodule plot models _cli _train"


def test_imports_run_one_way():
    root, order = Path(jaggraph.__file__).parent, LAYERS.split()
    for number, layer in enumerate(order):
        paths = [*root.glob(f"{layer}.py"), *root.glob(f"{layer}/**/*.py")]
        assert paths, layer
        for path in paths:
            imported = re.findall(r"(?:from|import) jaggraph\.(\w+)", path.read_text())
            assert set(imported) <= set(order[: number + 1]), path
