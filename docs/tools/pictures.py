"""Draws the manual's pictures: the diagrams, the examples' plots, and an event of each shipped pipeline."""

import io
import os
import tempfile
from pathlib import Path

import awkward as ak
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from PIL import Image

from docs.tools import ROOT, examples, steps
from jaggraph import plot, to_graphs, to_padded

FOLDER = ROOT / "docs/pictures"
EVENT_COLORS = ["#9ecae9", "#ffbf79", "#a5d99c"]

# For each page: the files that its examples save, and the names of those pictures.
SAVED_BY_EXAMPLES = {
    "tutorial.md": {"event.png": "tutorial_event"},
    "plots.md": {"features.png": "plot_features", "sizes.png": "plot_sizes"},
}
# For each config: its real sample, with any table of truth, and the arguments of `plot.event`.
GALLERY = {
    "jets": ("jets/val_top.parquet", {"color": ("x", 0)}),
    "jetclass2": ("physics/JetClassII_example.parquet", {"color": ("x", 0), "channels_first": True}),
    "pfnano": ("physics/pfnano_rntuple.root", {"color": ("x", 0)}),
    "physlite": ("physics/physlite.root", {"color": ("x", 3)}),
    "physlite_vertices": ("physics/physlite.root", {"color": ("x", 2)}),
    "spanet": ("physics/spanet_ttbar.h5", {"color": ("x", 5)}),
    "nanoaod": ("physics/nano_dy.root", {}),
    "nanoaod_events": ("physics/nano_dy.root", {"color": ("x", 0)}),
    "telescope": (("hits/total", "hits/mc_truth"), {"color": ("x", 3), "axes": (0, 2)}),
    "trackml": (("trackml/*-hits.csv.gz", "trackml/*-truth.csv.gz"), {"edge_color": "edge_label"}),
    "molecules": ("molecules/esol.parquet", {"color": ("x", 5), "edge_color": ("edge_attr", 1)}),
    "sequences": ("sequences/elasticc_sample_seed0.parquet", {"color": ("x", 3)}),
    "sessions": ("sequences/data_seq.parquet", {"color": "item"}),
    "poses": ("sequences/hf_pose_137x2.parquet", {}),
}
# Names for the expressions that are too long to label an axis.
SHORT = {
    "clip((log(pt * scale) - 1.7) * 0.7, -5, 5)": "log(pt), scaled",
    "AnalysisJetsAuxDyn.SumPtTrkPt500 / AnalysisJetsAuxDyn.pt": "SumPtTrkPt500 / pt",
    'code(prvDiaSources.filterName, ["u", "g", "r", "i", "z", "Y"])': "code(filterName, ...)",
    "INPUTS.Source.btag": "btag, standardised",
}


def write():
    plt.switch_backend("Agg")
    save(events_to_batch(), "batch", dpi=130)
    save(steps.figure(), "steps", dpi=110)
    for page, pictures in SAVED_BY_EXAMPLES.items():
        with tempfile.TemporaryDirectory() as scratch:
            examples.run(ROOT / "docs" / page, Path(scratch))
            for file, name in pictures.items():
                shrink(Path(scratch, file), name)
    real = Path(os.environ["JAGGRAPH_TEST_DATA"])
    for name, (sample, style) in GALLERY.items():
        save(one_event(name, real, sample, style), name, dpi=100)


def save(figure, name, dpi):
    figure.savefig(buffer := io.BytesIO(), dpi=dpi)
    plt.close(figure)
    shrink(buffer, name)


def shrink(picture, name):
    """Stores a picture with a palette, which takes a third of the space."""
    palette = Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    palette.save(FOLDER / f"{name}.png", optimize=True)


def one_event(name, real, sample, style):
    """A large event from the first batch that the config gives. Prints the batch's shapes for the gallery."""
    keys = ["train"] if isinstance(sample, str) else ["train.files", "train.join.truth.files"]
    files = [f"data.{key}={real / path}" for key, path in zip(keys, np.atleast_1d(sample), strict=True)]
    with initialize_config_module("jaggraph.configs", version_base="1.3"):
        config = compose("train", [f"data={name}", *files, "data.test=${data.train}"])
    if name == "trackml":
        config.data.nodes.cut = "1.5 < phi < 2.1"
    data = instantiate(config.data)
    batch = data.preview("test")
    dense = isinstance(batch, dict)
    print(name, {key: list(value.shape) for key, value in batch.items()} if dense else batch)
    sizes = batch["lengths"] if dense else batch.node_stores[0].ptr.diff()
    index = int(sizes.argsort(stable=True)[len(sizes) * 9 // 10])
    figure, ax = plt.subplots(figsize=(5.2, 3.4), layout="constrained")
    if name == "poses":
        frames = batch["x"][index, : sizes[index]]
        times = torch.arange(len(frames))[:, None].expand(frames.shape[:2])
        found = (frames != 0).all(dim=-1)
        figure.colorbar(ax.scatter(*frames[found].T, c=times[found], s=2), label="frame")
        ax.set(title=f"entry {batch['entry'][index]}: {len(frames)} frames", xlabel="x", ylabel="y")
        ax.invert_yaxis()
        return figure
    if name == "molecules":  # Atoms have no positions, so they are laid out by their bonds.
        graph = nx.Graph(batch.edge_index.T.tolist())
        atoms = range(batch.ptr[index], batch.ptr[index + 1])
        places = nx.kamada_kawai_layout(graph.subgraph(atoms))
        batch.pos = torch.zeros(batch.num_nodes, 2)
        batch.pos[atoms.start : atoms.stop] = torch.tensor(np.array([places[atom] for atom in atoms]))
        ax.set_axis_off()
    if name == "trackml":  # The search is in eta and phi, but tracks show best from the side.
        batch.pos = batch.x[:, [1, 0]]
    plot.event(batch, index, data=data, ax=ax, **style)
    if name == "trackml":
        ax.set(xlabel="z", ylabel="r")
    ax.locator_params(nbins=5)
    for each in figure.axes:
        label = each.get_ylabel()
        if label.startswith("x["):
            label = config.data.nodes.x[style["color"][1]]
        each.set_ylabel(SHORT.get(label, label))
    return figure


def events_to_batch():
    """Three small events, beside the two kinds of batch that jaggraph really makes of them."""
    events = ak.Array(
        {
            "e": [[7, 2, 5, 1], [9, 4], [3, 8, 6]],
            "u": [[0.0, 0.9, 1.3, 0.2], [2.2, 2.9], [3.8, 4.4, 5.0]],
            "v": [[0.0, -0.2, 0.8, 1.0], [0.0, 0.9], [0.0, 1.0, 0.1]],
        }
    )
    nodes = {"x": "e", "pos": ["u", "v"]}
    graphs, dense = to_graphs(events, nodes, edges={"k": 2}), to_padded(events, nodes)
    figure, ax = plt.subplots(figsize=(9, 3.5))
    ax.set(position=(0, 0, 1, 1), xlim=(0, 25.7), ylim=(10, 0))
    ax.set_axis_off()

    def cells(left, top, values, colors, label=""):
        ax.text(left - 0.25, top + 0.4, label, ha="right", va="center", family="monospace")
        for place, (value, color) in enumerate(zip(values, colors, strict=True)):
            ax.add_patch(plt.Rectangle((left + 0.8 * place, top), 0.8, 0.8, fc=color, ec="white", lw=1.5))
            ax.text(left + 0.8 * place + 0.4, top + 0.44, int(value), ha="center", va="center")

    def arrow(start, end, label, height):
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": "0.3", "lw": 1.5})
        ax.text(7.2, height, label, ha="center", family="monospace", size=9)

    ax.text(0.4, 2.9, "Events in your files", weight="bold", size=11)
    ax.text(10, 0.8, "A batch of PyG graphs", weight="bold", size=11)
    ax.text(10, 6.1, "or of padded tensors", weight="bold", size=11)
    for row, color in enumerate(EVENT_COLORS):
        cells(2.2, 3.5 + row, events.e[row], [color] * len(events.e[row]), f"row {row}")
        shades = [color if real else "0.92" for real in dense["mask"][row]]
        cells(11.8, 6.7 + 0.9 * row, dense["x"][row], shades, "x" if row == 1 else "")
        cells(17.6, 6.7 + 0.9 * row, dense["mask"][row], shades, "mask" if row == 1 else "")
        cells(23.9, 6.7 + 0.9 * row, [dense["lengths"][row]], [color], "lengths" if row == 1 else "")
    arrow((6, 4.4), (9.5, 2.9), 'edges={"k": 2}', 2.3)
    arrow((6, 5.6), (9.5, 7.4), "pad=True", 7.4)
    shades = [EVENT_COLORS[event] for event in graphs.batch]
    cells(11.8, 1.5, graphs.x, shades, "x")
    cells(11.8, 2.5, graphs.batch, shades, "batch")
    cells(11.8, 3.5, graphs.ptr, ["0.92"] * 4, "ptr")
    places = graphs.pos.numpy() * [1, 1.5] + [20, 1.9]
    for ends in graphs.edge_index.T.numpy():
        ax.plot(*places[ends].T, color="0.45", lw=1, zorder=1)
    ax.scatter(*places.T, s=230, c=shades, zorder=2)
    for place, value in zip(places, graphs.x.tolist(), strict=True):
        ax.text(place[0], place[1] + 0.04, value, ha="center", va="center")
    ax.text(22.5, 4.5, "edge_index", ha="center", family="monospace")
    return figure
