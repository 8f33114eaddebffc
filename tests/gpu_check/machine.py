"""What this machine has."""

import json
import platform
import re
import tomllib
from importlib.metadata import distributions
from pathlib import Path

from tests.gpu_check.processes import Result

ROOT = Path(__file__).parents[2]


def describe() -> Result:
    """The versions and the cards as JSON, or a failure that names every dependency that is missing."""
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in requirements]
    if missing := [name for name in names if name not in installed]:
        return Result("FAILED", f"jaggraph needs {', '.join(missing)}. Install them, or set PYTHON.")

    import torch

    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [f"{name} {installed.get(name, 'absent')}" for name in ("triton", "lightning", "numba")]
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_name(card) for card in range(count)]
    return Result("ok", json.dumps({"versions": ", ".join(versions), "cards": cards}))
