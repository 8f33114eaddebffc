"""Generates labelled toy jets with JetClass-style columns."""

import tempfile
from pathlib import Path

import awkward as ak
import numpy as np

_JETS_PER_CLASS = 2500
_PRONGS = {"qcd": 1, "top": 3}


def toy_jets(folder: Path) -> Path:
    """`folder`, made first if need be, with a file for each class.

    It appears whole or not at all, and of several processes that make it at once, one wins.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            draft = Path(scratch, "jets")
            draft.mkdir()
            for label, (name, prongs) in enumerate(_PRONGS.items()):
                ak.to_parquet(_jets(label, prongs), draft / f"{name}.parquet", extensionarray=False)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder


def _jets(label: int, prongs: int) -> ak.Array:
    """Particles scattered around `prongs` axes. The classes differ in shape, not in size."""
    rng = np.random.default_rng(label)
    size = _JETS_PER_CLASS
    counts = 5 + rng.poisson(rng.gamma(8, 3, size))
    jet = np.repeat(np.arange(size), counts)
    axes = rng.normal(0, 0.17, (size, prongs, 2))
    axes -= axes.mean(axis=1, keepdims=True)
    spread = rng.lognormal(np.log(0.1 if prongs == 1 else 0.06), 0.35, size)
    prong = rng.integers(prongs, size=len(jet))
    deta, dphi = (axes[jet, prong] + rng.normal(size=(len(jet), 2)) * spread[jet, None]).T
    shares = rng.exponential(size=len(jet)) ** 2 + 1e-3
    jet_pt = rng.uniform(550, 650, size)
    pt = shares / np.bincount(jet, shares)[jet] * jet_pt[jet]
    eta, phi = deta + rng.uniform(-2, 2, size)[jet], dphi + rng.uniform(-np.pi, np.pi, size)[jet]
    particles = {
        "px": pt * np.cos(phi),
        "py": pt * np.sin(phi),
        "pz": pt * np.sinh(eta),
        "energy": pt * np.cosh(eta),
        "deta": deta,
        "dphi": dphi,
    }
    return ak.Array(
        {
            f"part_{name}": ak.unflatten(values.astype(np.float32), counts)
            for name, values in particles.items()
        }
        | {
            "jet_pt": jet_pt.astype(np.float32),
            "jet_energy": np.bincount(jet, particles["energy"]).astype(np.float32),
            "label": np.full(size, label),
        }
    )
