"""The errors that a newcomer meets show the user's own input, mended. Each remedy here is then followed."""

import re
import warnings

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from jaggraph import DataError, Edges, EventDataModule, Join, Nodes, Source, knn_graph, plot, to_graphs
from jaggraph.models import EventModel

SHOP = ak.Array(
    {
        "price": [[0.0, 2.0, 4.0], [1.0, 3.0]],
        "qty": [[1, 2, 3], [4, 5]],
        "rating": [[1.0, None, 3.0], [4.0, 5.0]],
        "item": [["b", "a", "c"], ["a", "b"]],
        "time": [[1_700_000_000, 1_700_000_001, 1_700_000_002], [1_700_000_003, 1_700_000_004]],
        "tags": [[7.0], [8.0, 9.0, 10.0]],
        "repeated": [[1, 1, 1], [0, 0]],
        "ragged": [[[1.0], [2.0, 3.0], []], [[4.0], [5.0]]],
        "age": [30, None],
        "churn": [1, 0],
        "score": [1.0, 0.0],
        "shop": ["web", "store"],
        "code": ["01", "02"],
        "unit price": [5.0, 6.0],
        "2020": [0.5, 1.5],
    }
)
QUIET = dict.fromkeys(
    ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False
)


def x(text):
    return to_graphs(SHOP, {"x": [text]}).x[:, 0].tolist()


def x_beside_qty(text):
    return to_graphs(SHOP, {"x": ["qty", text]}).x[:, 1].tolist()


def y(text):
    return to_graphs(SHOP, event={"y": text})["y"].tolist()


def cut(text):
    return to_graphs(SHOP, event={"y": "churn"}, cut=text)["entry"].tolist()


def node_cut(text):
    return to_graphs(SHOP, {"x": "qty", "cut": text}).x.tolist()


def sort_by(text):
    return to_graphs(SHOP, {"x": "qty", "sort_by": text}).x.tolist()


def attr(text):
    return to_graphs(SHOP[1:], {"x": "qty"}, edges={"attr": text}).edge_attr.tolist()


def reweight_by(text):
    data = EventDataModule(SHOP, event={"y": "churn"}, reweight={"by": text})
    return data.preview()["weight"].tolist()


# Where an expression stands, the mistake, the expression that the message offers, and what that gives
MENDED = [
    (cut, "churn = 1", "churn == 1", [0]),
    (cut, "churn == 1 && shop != 'a=b!'", "churn == 1 and shop != 'a=b!'", [0]),
    (cut, "churn > 5 OR sum(qty, axis=0) > 8", "churn > 5 or sum(qty, axis=0) > 8", [1]),
    (cut, "!churn", "not churn", [1]),
    (y, "unit price", 'col("unit price")', [5, 6]),
    (y, "`unit price` * 2", 'col("unit price") * 2', [10, 12]),
    (y, "2020", 'col("2020")', [0.5, 1.5]),
    (y, "2020", "+2020", [2020, 2020]),
    (cut, "age is not None", "not isnull(age)", [0]),
    (cut, "age == None", "isnull(age)", [1]),
    (x, "price if price > 2 else -1", "where(price > 2, price, -1)", [-1, -1, 4, -1, 3]),
    (y, "price.mean()", "mean(price)", [2, 2]),
    (cut, "shop.isin(['web'])", "isin(shop, ['web'])", [0]),
    (y, "age.fillna(0)", "fill(age, 0)", [30, 0]),
    (x, "torch.square(qty)", "square(qty)", [1, 4, 9, 16, 25]),
    (x, "ak.sum(ragged, axis=2)", "sum(ragged, axis=1)", [1, 5, 0, 4, 5]),
    (x, "ragged.sum(dim=-1)", "sum(ragged, axis=-1)", [1, 5, 0, 4, 5]),
    (y, "ak.num(qty)", "len(qty)", [3, 2]),
    (x, "ak.concatenate([tags, price], axis=1)", "concat(tags, price)", [7, 0, 2, 4, 8, 9, 10, 1, 3]),
    (x, "concat([tags, price])", "concat(tags, price)", [7, 0, 2, 4, 8, 9, 10, 1, 3]),
    (x, "max(price, 2)", "maximum(price, 2)", [2, 2, 4, 2, 3]),
    (x, "price[:churn]", "price[local_index(price) < churn]", [0]),
    (x_beside_qty, "price - price[:1]", "price[0]", [0, 0, 0, 1, 1]),
    (y, "count(price > 1)", "sum(price > 1)", [2, 1]),
    (y, "qty[score]", "int(score)", [1, 0]),
    (cut, "hash(score) >= 0", "hash(int(score))", [0, 1]),
    (cut, "score", "score != 0", [0]),
    (cut, "churn == 0 or score", "score != 0", [0]),
    (node_cut, "price", "price != 0", [2, 3, 4, 5]),
    (cut, "price > 3", "any(price > 3)", [0]),
    (y, "code", "float(code)", [1, 2]),
    (y, "churn + code", "float(code)", [1, 2]),
    (y, "churn == code", "float(code)", [1, 2]),
    (y, "age", "fill(age, 0)", [30, 0]),
    (y, "repeated", "repeated[0]", [1, 0]),
    (y, "qty + 1", "(qty + 1)[0]", [2, 5]),
    (y, "qty + 1", "max(qty + 1)", [4, 6]),
    (x, "rating", "fill(rating, 0)", [1, 0, 3, 4, 5]),
    (x, "12 / price", "where(isfinite(12 / price), 12 / price, 0)", [0, 6, 3, 12, 4]),
    (x, "time", "time - 1700000000", [0, 1, 2, 3, 4]),
    (x, "time + 1", "(time + 1) - 1700000001", [0, 1, 2, 3, 4]),
    (x, "ragged", "sum(ragged, axis=-1)", [1, 5, 0, 4, 5]),
    (x, "ragged", "flatten(ragged)", [1, 2, 3, 4, 5]),
    (
        x_beside_qty,
        "concat(price[:1], price)",
        "mean(concat(price[:1], price))",
        [1.5] * 3 + [np.float32(5 / 3)] * 2,
    ),
    (x_beside_qty, "tags", "mean(tags)", [7, 7, 7, 9, 9]),
    (sort_by, "item", "alphabetical(item)", [2, 1, 3, 4, 5]),
    (attr, "price", "source(price)", [3, 1]),
    (reweight_by, "score", "int(score)", [1, 1]),
]


def message_of(function, *arguments, **keywords):
    with pytest.raises((ValueError, TypeError)) as caught:
        function(*arguments, **keywords)
    assert type(caught.value).__module__ in ("builtins", "jaggraph", "jaggraph._dataset.dataset")
    assert "<the " not in str(caught.value)  # All gaps are filled.
    return str(caught.value)


@pytest.mark.parametrize(("place", "mistake", "mended", "expected"), MENDED, ids=[row[1] for row in MENDED])
def test_an_error_shows_the_users_expression_mended(place, mistake, mended, expected):
    subject, _, advice = message_of(place, mistake).partition(f' "{mistake}"')
    assert re.fullmatch(r"[\w.\[\]]+", subject)  # The message begins with the setting.
    assert f" {mended}" in advice
    assert place(mended) == expected


@pytest.mark.parametrize(
    ("text", "condition", "kept"),
    [("rating", "not isnull(rating)", [1, 3, 4, 5]), ("12 / price", "isfinite(12 / price)", [6, 3, 12, 4])],
)
def test_the_other_remedies_for_a_value_that_is_not_finite(text, condition, kept):
    message = message_of(x, text)
    assert f"give nodes the cut {condition}." in message and "set missing=0" in message
    assert to_graphs(SHOP, {"x": text, "cut": condition}).x.tolist() == kept
    assert [value for value in to_graphs(SHOP, {"x": text}, missing=0).x.tolist() if value] == kept


def test_lists_of_two_lengths_are_named_and_offered_as_two_collections():
    message = message_of(x_beside_qty, "tags")
    assert "lengths, 1 and 3. Those are tags and qty" in message
    nodes = {"first": {"x": ["qty"]}, "second": {"x": ["tags"]}}
    assert f"nodes={nodes}".replace("'", '"') in message
    assert to_graphs(SHOP, nodes)["second"].ptr.tolist() == [0, 1, 4]


def test_text_as_a_label_is_offered_code_of_that_column():
    assert 'code(shop, ["first value", "second value"])' in message_of(y, "shop")
    assert y('code(shop, ["store", "web"])') == [1, 0]


@pytest.mark.parametrize(
    ("mistake", "shown", "mended"),
    [
        ({"event": "churn"}, 'event={"y": "churn"}', {"event": {"y": "churn"}}),
        ({"label": "churn"}, 'event={"y": "churn"}', {"event": {"y": "churn"}}),
        ({"edges": 1}, 'edges={"k": 1}', {"edges": {"k": 1}}),
        ({"k": 1}, 'edges={"k": 1}', {"edges": {"k": 1}}),
        ({"edges": {"knn": 1}}, 'Did you mean "k"?', {"edges": {"k": 1}}),
        ({"reweight": "churn"}, 'reweight={"by": "churn"}', {"reweight": {"by": "churn"}}),
        ({"filter": "churn > 0"}, 'cut="churn > 0"', {"cut": "churn > 0"}),
        (
            {"standardize": True},
            '"standardize": True in nodes',
            {"nodes": {"x": "price", "standardize": True}},
        ),
        ({"nodes": {"x": {"qty", "price"}}}, 'as in ["price", "qty"]', {"nodes": {"x": ["price", "qty"]}}),
        (
            {"event": {"f": {"score", "churn"}}},
            'as in ["churn", "score"]',
            {"event": {"f": ["churn", "score"]}},
        ),
        (
            {"nodes": ["churn"]},
            'event={"features": ["churn"]}',
            {"nodes": None, "event": {"features": ["churn"]}},
        ),
    ],
)
def test_a_setting_in_the_wrong_form_or_place_is_shown_in_the_right_one(mistake, shown, mended):
    def preview(settings):
        return EventDataModule(SHOP, **{"nodes": {"pos": ["price"]}} | settings).preview()

    assert shown in message_of(preview, mistake)
    assert 0 in preview(mended)["entry"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Source("a.csv", groupby="user"), 'Source: unknown key "groupby". Did you mean "group_by"?'),
        (lambda: Join("a.csv", on="user"), 'Join: unknown key "on". Did you mean "key"?'),
        (lambda: Source("a", csv={"sep": ";"}), 'Source.csv: unknown key "sep". Did you mean "delimiter"?'),
        (
            lambda: Source("a.csv", join=Join("b.csv", "user")),
            'Source.join: give each table a name, as in join={"truth": Join(...)}',
        ),
        (lambda: Nodes(x=[]), "Nodes.x: it is empty"),
        (lambda: Edges(k=0), "Edges.k: it must be greater than 0"),
    ],
)
def test_the_classes_of_settings_give_one_plain_sentence(make, message):
    assert message_of(make) == message


def test_errors_of_csv_files_show_where_the_option_goes(tmp_path):
    def read(source, **settings):
        return EventDataModule(test=source, **settings).preview("test")["y"].tolist()

    (bare := tmp_path / "bare.csv").write_text("1,2\n3,4\n")
    assert 'Source(..., csv={"column_names": ["c0", "c1"]})' in message_of(read, bare, event={"y": "c1"})
    assert read(Source(bare, csv={"column_names": ["c0", "c1"]}), event={"y": "c1"}) == [2, 4]

    (clicks := tmp_path / "clicks.csv").write_text("user\n7\n")
    (users := tmp_path / "users.csv").write_text("user,age\n7,30\nx8,40\n")
    join = {"users": Join(users, "user")}
    message = message_of(read, Source(clicks, join=join), event={"y": "users.age"})
    assert 'Source(..., csv={"column_types": {"user": "string"}})' in message
    mended = Source(clicks, join=join, csv={"column_types": {"user": "string"}})
    assert read(mended, event={"y": "users.age"}) == [30]


def test_a_column_that_one_file_lacks_is_offered_fill(tmp_path):
    pd.DataFrame({"a": [1], "b": [2]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"a": [3]}).to_parquet(tmp_path / "1.parquet")
    assert "fill(b, 0)" in message_of(EventDataModule(test=tmp_path, event={"y": "b"}).preview, "test")
    assert EventDataModule(test=tmp_path, event={"y": "fill(b, 0)"}).preview("test")["y"].tolist() == [2, 0]


def test_evaluating_on_the_training_events_warns(tmp_path):
    def warnings_of(**settings):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            EventDataModule(event={"y": "churn"}, **settings).setup("fit")
        return " ".join(str(each.message) for each in caught)

    for name in "ab":
        ak.to_parquet(SHOP[["churn"]], tmp_path / f"{name}.parquet")
    same = {"train": tmp_path, "val": tmp_path}
    assert "val has the same files as train" in warnings_of(**same)
    assert "val has the same files as train" in warnings_of(**same, cut={"val": "churn == 0"})
    assert warnings_of(**same, cut={"val": "churn == 0", "train": "churn != 0"}) == ""

    a, b = tmp_path / "a.parquet", tmp_path / "b.parquet"
    assert "as the arguments train and val" in warnings_of(train={"train": a, "validation": b})
    assert warnings_of(train=a, val=b) == ""


def labelled(labels, text="label", per_node=False, **settings):
    events = ak.Array({"e": [[1.0, 2.0]] * len(labels), "label": labels})
    tensors = (
        {"nodes": {"x": ["e"], "extra": {"y": text}}} if per_node else {"nodes": ["e"], "event": {"y": text}}
    )
    return EventDataModule(events, **tensors, **settings)


def fit(model, data):
    Trainer(max_epochs=1, accelerator="cpu", **QUIET).fit(model, data)


@pytest.mark.parametrize("settings", [{}, {"per_node": True}, {"per_node": True, "pad": 3}], ids=str)
def test_the_labels_minus_one_and_one_are_not_learned_as_one_class(settings):
    with pytest.raises(DataError, match=re.escape("For the classes 0 and 1, write (label) > 0")):
        EventModel.for_data(labelled([-1, 1] * 4, **settings))
    assert EventModel.for_data(labelled([-1, 1] * 4, "(label) > 0", **settings)).hparams["outputs"] == 2

    # Here -1 does mean "no label", although the first batch has no 0.
    data = labelled([-1, 1] * 4 + [0], batch_size=2, shuffle_buffer=0, **settings)
    assert not EventModel.for_data(data).hparams["regression"]


def test_a_label_beyond_the_classes_is_offered_three_remedies():
    data = labelled([1, 3, 1, 3])
    message = message_of(fit, EventModel.for_data(data, "deepsets"), data)
    for remedy, text, settings in [
        ("for_data(data, outputs=4)", "label", {"outputs": 4}),
        ("code(..., [1, 3])", "code(label, [1, 3])", {}),
        ("float(...)", "float(label)", {}),
    ]:
        assert remedy in message
        data = labelled([1, 3, 1, 3], text)
        fit(EventModel.for_data(data, "deepsets", **settings), data)


def test_regression_on_integers_has_an_output_for_each_value():
    data = labelled([10, 300, 20, 40])
    model = EventModel.for_data(data, "deepsets", regression=True)
    fit(model, data)
    assert model(data.preview()).shape == (4, 1)


def test_a_class_in_brackets_warns_that_it_is_regressed():
    with pytest.warns(UserWarning, match='For classes, write "label" without the brackets'):
        assert EventModel.for_data(labelled([0, 1], ["label"])).hparams["regression"]


def test_a_model_takes_a_single_graph():
    data = labelled([0, 1], shuffle_buffer=0)
    model = EventModel.for_data(data, "deepsets").eval()
    torch.testing.assert_close(model(data.train_dataloader().dataset[1]), model(data.preview())[1:])


NEW_EVENTS = ak.Array({"e": [[1.0], [2.0]], "label": [0, 1]})


def checkpoint_of(data, folder):
    trainer = Trainer(max_steps=1, accelerator="cpu", **QUIET)
    trainer.fit(EventModel.for_data(data, "deepsets"), data)
    trainer.save_checkpoint(folder / "model.ckpt")
    return folder / "model.ckpt"


def test_a_mistyped_keyword_is_not_dropped_when_a_checkpoint_is_loaded(tmp_path):
    path = checkpoint_of(labelled([0, 1, 0, 1]), tmp_path)
    message = message_of(EventDataModule.load_from_checkpoint, path, predict=NEW_EVENTS, cuts="label > 0")
    assert 'has no argument "cuts". Did you mean "cut"' in message
    loaded = EventDataModule.load_from_checkpoint(
        path, predict=NEW_EVENTS, cut="label > 0", map_location="cpu"
    )
    assert loaded.preview("predict").entry.tolist() == [1]


def test_weights_alone_are_no_checkpoint(tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "weights.pt")
    assert "not a Lightning checkpoint" in message_of(
        EventDataModule.load_from_checkpoint, tmp_path / "weights.pt"
    )


def test_a_checkpoints_scaling_is_not_dropped(tmp_path):
    settings = {
        "nodes": {"x": "e", "standardize": True},
        "event": {"y": "label", "features": ["10 * label"]},
        "standardize": ["features"],
    }
    path = checkpoint_of(EventDataModule(NEW_EVENTS, **settings), tmp_path)

    def load(**changes):
        return EventDataModule.load_from_checkpoint(path, predict=NEW_EVENTS, **changes)

    assert 'Put "standardize": True in nodes' in message_of(load, nodes={"x": "2 * e"})
    assert load(nodes={"x": "2 * e", "standardize": True}).preview("predict").x.tolist() == [1, 5]
    assert 'Set standardize=["features"]' in message_of(load, standardize=None)
    assert "features" not in load(standardize=None, event={"y": "label"}).preview("predict")

    unscaled = EventDataModule(val=NEW_EVENTS, **settings | {"nodes": {"x": "e"}})
    trainer = Trainer(accelerator="cpu", **QUIET)
    model = EventModel.load_from_checkpoint(path)
    assert "unscaled values" in message_of(trainer.validate, model, unscaled, ckpt_path=path)


def test_a_misplaced_join_is_not_repeated_with_its_credentials():
    message = message_of(EventDataModule, "hits.csv", join="https://me:secret@127.0.0.1/truth.csv")
    assert "Source(..., join=...)" in message and "secret" not in message


def test_the_wrong_object_is_named():
    data = labelled([0, 1])
    batch = data.preview()
    assert "train_dataloader().dataset[0]" in message_of(lambda: data[0])
    assert "takes the EventDataModule, not a Loader" in message_of(
        EventModel.for_data, data.train_dataloader()
    )
    assert "Write outputs=5" in message_of(EventModel.for_data, data, num_classes=5)
    assert "takes the EventDataModule, not a DataBatch" in message_of(plot.features, batch)
    assert "Pass data.preview()" in message_of(plot.event, data)
    assert "Pass batch.batch" in message_of(knn_graph, batch.x, 1, batch)
    assert "got ndarray" in message_of(knn_graph, np.zeros((2, 1)), 1)
