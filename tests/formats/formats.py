"""Writes the same events in every format, and serves files over HTTP on loopback."""

import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import awkward as ak
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

BY_ROOT = Path(__file__).parent / "by_root"
SUFFIXES = {"parquet": "parquet", "ttree": "root", "rntuple": "root", "feather": "feather"}
SUFFIXES |= {"stream": "arrow", "hdf5": "h5"}


def write_as(kind, stem, columns, block=1000):
    """Writes NumPy arrays and awkward lists in row groups, baskets, clusters or chunks of `block` rows."""
    path = Path(f"{stem}.{SUFFIXES[kind]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = len(next(iter(columns.values())))
    if kind in ("ttree", "rntuple"):
        spans = pairwise([0, *range(block, rows, block), rows])
        first, *rest = ({name: values[a:b] for name, values in columns.items()} for a, b in spans)
        with uproot.recreate(path) as file:
            tree = (file.mktree if kind == "ttree" else file.mkrntuple)("Events", first)
            for more in rest:
                tree.extend(more)
    elif kind == "hdf5":
        with h5py.File(path, "w") as file:
            for name, values in columns.items():
                values = _ragged(values) if isinstance(values, ak.Array) else values
                chunks = (min(block, rows), *values.shape[1:]) if rows else None
                file.create_dataset(name, data=values, chunks=chunks)
    else:
        table = pa.table({k: ak.to_arrow(ak.Array(v), extensionarray=False) for k, v in columns.items()})
        write_table(kind, path, table, block)
    return path


def write_table(kind, path, table, block=1000):
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=block, compression="none", use_dictionary=False)
    else:
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, block)
    return path


def _ragged(lists):
    values = ak.to_numpy(ak.flatten(lists))
    rows = np.split(values, np.cumsum(ak.to_numpy(ak.num(lists)))[:-1]) if len(lists) else []
    ragged = np.empty(len(rows), h5py.vlen_dtype(values.dtype))
    for number, row in enumerate(rows):
        ragged[number] = row
    return ragged


def sized(sizes, first=0):
    """The columns of `tests.reference.write_sized`."""
    ids = np.arange(first, first + len(sizes))
    e = ak.unflatten(ids.repeat(sizes).astype(np.float32), sizes)
    return {"id": ids, "label": np.zeros(len(ids), np.int64), "e": e}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server = self.server
        server.requests += 1
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        status = server.fault(self) or (200 if path.is_file() else 404)
        if status != 200:
            return self._answer(status, b"", {})
        size, headers = path.stat().st_size, {"ETag": f'"{path.stat().st_mtime_ns}"'}
        start, end = 0, size
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            start, end = int(asked[1]), min(int(asked[2]) + 1, size)
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(end - start) if self.command == "GET" else range(end - start)
        return self._answer(status, data, headers)

    do_HEAD = do_GET

    def _answer(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(data)
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    """A server of `folder`. Set its `fault` to give a status for a request, or its `ranges` to false."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.fault, server.ranges = folder, lambda request: None, True
        server.requests = server.sent = 0
        server.url = lambda path: f"http://127.0.0.1:{server.server_port}/{path.relative_to(folder)}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
