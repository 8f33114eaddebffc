"""Reads through the public interface into Python lists, and picks the same out of `to_pylist()`."""

import datetime
import decimal
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph import EventDataModule

EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def batches(source, **arguments):
    arguments = {"batch_size": 1000, "num_workers": 0} | arguments
    return list(EventDataModule(predict=source, **arguments).predict_dataloader())


def events(source, expression, **arguments):
    """Each event's value of `expression`, with `None` for NaN."""
    found = batches(source, event={"value": expression}, **arguments)
    return [value for batch in found for value in plain(batch["value"])]


def nodes(source, expression, **arguments):
    """Each event's list of the values of `expression`, with `None` for NaN."""
    found = batches(source, nodes={"x": expression}, **arguments)
    return [plain(x) for batch in found for x in batch.x.split(batch.ptr.diff().tolist())]


def plain(tensor):
    values = tensor.numpy().astype(object)
    values[np.isnan(tensor.numpy())] = None
    return values.tolist()


def picked(value, path=()):
    """What a tensor should hold of the Python `value`: the field at `path`, under any lists."""
    match value:
        case list():
            return [picked(item, path) for item in value]
        case dict():
            return picked(value[path[0]], path[1:])
        case float() | decimal.Decimal():
            return None if math.isnan(value) else float(np.float32(value))
        case datetime.datetime():
            since = value.replace(tzinfo=value.tzinfo or datetime.UTC) - EPOCH
            return since // datetime.timedelta(microseconds=1) * 1000
    return value
