"""Names that say which process made a file, so that others can tell when a killed job has left it behind."""

import os
import re
import socket
import time
import uuid
from pathlib import Path

import psutil
import xxhash

# Earlier releases left out the machine and the process. What their killed jobs left must still be deleted.
NAME = r"(?:(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-)?[0-9a-f]{32}"
DRAFT = re.compile(rf"\.{NAME}")  # a file that is still being written
_DAY = 24 * 3600


def _machine() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())


def new_name() -> str:
    """A name that matches `NAME`, and that no other file has."""
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def abandoned(path: Path) -> bool:
    """Whether the process in the name has ended. Of another machine's, only a day's silence shows that."""
    owner = re.search(f"{NAME}$", path.name)
    if owner and owner["machine"] == _machine() and not psutil.pid_exists(int(owner["process"])):
        return True
    try:
        return time.time() - path.stat().st_mtime > _DAY
    except OSError:
        return True
