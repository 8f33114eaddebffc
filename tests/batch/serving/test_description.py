import ast
import json
from pathlib import Path

import awkward as ak
import pytest
import torch

from jaggraph import EventDataModule
from jaggraph._expressions.parser import Parser
from jaggraph._expressions.writing import written
from tests.batch.serving import rebuild
from tests.batch.serving.events import SETTINGS, random_rows, reloaded, write

ROWS = random_rows()


def through_json(description):
    return json.loads(json.dumps(description, allow_nan=False))


def as_tensors(value):
    return {k: as_tensors(v) for k, v in value.items()} if isinstance(value, dict) else torch.tensor(value)


@pytest.mark.parametrize("name", SETTINGS)
def test_numpy_alone_rebuilds_the_batch_from_a_checkpoint_s_description(tmp_path, name):
    path = write(tmp_path / "a.parquet", ROWS)
    data = EventDataModule(train=path, predict=path, **SETTINGS[name])
    batch, with_files = data.preview("predict"), data.describe()
    path.unlink()
    description = reloaded(data, tmp_path / "a.ckpt").describe()
    assert description == with_files == through_json(description)
    expected = batch if isinstance(batch, dict) else batch.to_dict()
    rebuilt = as_tensors(rebuild.rebuild(through_json(description), ROWS))
    torch.testing.assert_close(rebuilt, expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_the_rebuilding_code_imports_only_numpy_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(rebuild.__file__).read_text())))
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported == {"ast", "operator", "functools", "numpy"}
    assert not {"eval", "exec"} & {node.id for node in nodes if isinstance(node, ast.Name)}


def test_version_1_keeps_its_keys_and_their_meanings():
    data = EventDataModule(
        train={"a": ak.Array({"e": [[1.0, 5.0], []], "y": [0, 1]})},
        define={"twice": "2 * e"},
        nodes={"x": ["twice"], "pos": "e", "standardize": True, "sort_by": "-e"},
        event={"y": "y > 0"},
        cut={"train": "y < 2"},
        edges={"k": 1, "radius": float("inf"), "attr": ["distance"]},
        pad={"length": 4, "value": float("-inf")},
        reweight={"by": "y", "flatten": {"y": [0, 2]}},
    )

    def tensor(expression, own, dtype="float32", matrix=False, **more):
        columns = [{"expression": expression, "dtype": own, "width": 1}]
        unscaled = {"mean": None, "std": None, "missing": "raise"}
        return {"matrix": matrix, "dtype": dtype, "shape": [1] * matrix, "columns": columns} | unscaled | more

    stored = {"exploded": False, "from_transform": False}
    assert data.describe() == {
        "version": 1,
        "inputs": {
            "e": {"dtype": "float64", "shape": [None], **stored},
            "y": {"dtype": "int64", "shape": [], **stored},
        },
        "transform": None,
        "explode": [],
        "groups": ["a"],
        "cut": {"train": "y < 2", "val": None, "test": None, "predict": None},
        "missing": "raise",
        "layout": "padded",
        "named": False,
        "nodes": {
            "nodes": {"cut": None, "sort_by": "-e", "limit": 4, "keep": "first"}
            | {
                "tensors": {
                    "x": tensor("2 * e", "float64", matrix=True, mean=[6.0], std=[4.0]),
                    "pos": tensor("e", "float64"),
                },
                "pad": {"length": 4, "multiple": 1, "side": "right", "mode": "constant"}
                | {"channels_first": False, "value": {"x": "-inf", "pos": "-inf"}},
            }
        },
        "edges": [
            {"name": "to", "source": "nodes", "target": "nodes", "k": 1, "radius": "inf", "loop": False}
            | {"undirected": False, "period": None, "cell": False, "index": None, "cut": None}
            | {"tensors": {"edge_attr": tensor("distance()", "float32", matrix=True)}}
        ],
        "event": {"y": tensor("y > 0", "bool", "bool")},
        "weight": {"by": "y", "base": None, "flatten": [{"expression": "y", "edges": [0, 2]}]}
        | {"classes": [0, 1], "factors": [[1.0], [1.0]], "other": 1.0, "cap": None, "sample": False}
        | {"collection": None, "shares": None},
    }


@pytest.mark.parametrize(
    "text",
    [
        *(
            "a - (b - c) / (d * e)",
            "(-2) ** a ** -b",
            "(a ** b) ** c",
            "-(a + -0.0) % 3 // 2",
            "~a << 2 | b ^ c",
        ),
        *("1 < a <= b != c", "(a < b) == (c or d and not e)", "a and b and c and d", "a not in [1, -2.5]"),
        *(
            "a[0]",
            "a[-1][b]",
            "a[b > 0]",
            "a[:]",
            "a[1:-1:2]",
            "a[:, 0, :2]",
            "a[None, :] - b[..., 0]",
            "a[i, 1]",
        ),
        *("argmax(a)", "argmax([a, b])", "argmax([a])", "argmax(a, axis=-1)", "sum(a, axis=-1)", "count(a)"),
        *("code(a, ['u', \"it's\"])", "reshape(a, [-1, 3])", "reindex(i)", "reindex(i, 'jet')", "group()"),
        *("jets.pt + col('a/b') + col('inf') + col('class') + col('__a')", "np.pi * inf - -inf + nan"),
        *("clip(a, None, 18446744073709551615)", "concat(a, True, 1e-300)", "source(hash(a)) == target(b)"),
    ],
)
def test_an_expression_that_is_written_out_parses_to_the_same_thing(text):
    formula = Parser({}).parse("x", text)
    assert Parser({}).parse("x", written(formula)).term.digest == formula.term.digest


def test_definitions_that_double_again_and_again_are_refused():
    define = {"d0": "e"} | {f"d{n + 1}": f"d{n} + d{n}" for n in range(30)}
    data = EventDataModule(train="nowhere.parquet", define=define, nodes={"x": ["e", "d30"]})
    with pytest.raises(ValueError, match=r'the limit is 2,000,000. The longest is nodes.x\[1\] "d30"'):
        data.describe()


def test_what_neither_a_checkpoint_nor_a_file_tells_is_null(tmp_path):
    path = write(tmp_path / "a.parquet", ROWS)
    data = EventDataModule(train=path, **SETTINGS["graph"])
    full = data.describe()
    assert reloaded(data, tmp_path / "a.ckpt", without=["types"]).describe() == full
    path.unlink()
    bare = reloaded(data, tmp_path / "a.ckpt", without=["types"]).describe()
    x, known = (each["nodes"]["nodes"]["tensors"]["x"] for each in (bare, full))
    assert x == known | {"columns": [each | {"dtype": None, "width": None} for each in known["columns"]]}
    assert bare["inputs"].keys() == full["inputs"].keys()
    assert bare["inputs"]["e"]["dtype"] is bare["edges"][0]["tensors"]["edge_attr"]["shape"] is None
    changed = reloaded(data, tmp_path / "a.ckpt", event={"y": "mass", "m": "float64(mass)"}).describe()
    assert [each["dtype"] for each in changed["event"].values()] == [None, "float64"]


def test_stored_edges_and_the_columns_of_a_transform_are_described():
    data = EventDataModule(
        test=ak.Array({"e": [[1.0, 2.0]], "links": [[[0], [1]]]}),
        transform=lambda events: ak.with_field(events, events.e * 2, "twice"),
        columns=["e"],
        nodes={"x": "twice"},
        edges={"index": ["links[0]", "links[1]"]},
    )
    description = data.describe()
    assert description["transform"] == {"columns": ["e"]}
    assert [each["from_transform"] for each in description["inputs"].values()] == [True, False]
    assert description["edges"][0]["index"] == ["links[0]", "links[1]"]
