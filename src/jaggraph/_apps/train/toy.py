"""Generates labelled toy jets with JetClass-style columns.

A jet is a spray of particles. They cluster around one axis, or "prong", in the class qcd, and around three
in the class top. A direction is given by `eta`, along the beam, and `phi`, around it. `pt` is the momentum
across the beam.
"""

import tempfile
from pathlib import Path

import awkward as ak
import numpy as np

_JETS_PER_CLASS = 2500
_PRONGS_OF_CLASS = {"qcd": 1, "top": 3}


def toy_jets(folder: Path) -> Path:
    """Returns `folder`, which is first made, with a file for each class, if it does not exist.

    It appears whole or not at all, and of several processes that make it at once, one wins.
    """
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch, "jets")
        draft.mkdir()
        for label, (class_name, num_prongs) in enumerate(_PRONGS_OF_CLASS.items()):
            jets = _jets(label, num_prongs)
            ak.to_parquet(jets, draft / f"{class_name}.parquet", extensionarray=False)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # If it does, another process has won.
                raise
    return folder


def _jets(label: int, num_prongs: int) -> ak.Array:
    """Returns the jets of one class. The classes differ in shape, not in size."""
    rng = np.random.default_rng(label)
    num_jets = _JETS_PER_CLASS

    # Each jet has at least 5 particles, and 29 on average.
    particle_counts = 5 + rng.poisson(rng.gamma(shape=8, scale=3, size=num_jets))
    jet_of_particle = np.repeat(np.arange(num_jets), particle_counts)
    num_particles = len(jet_of_particle)

    # Each particle is scattered around one prong. Offsets are in (eta, phi), from the jet's axis.
    prong_offsets = rng.normal(0, 0.17, size=(num_jets, num_prongs, 2))
    prong_offsets -= prong_offsets.mean(axis=1, keepdims=True)
    median_width = 0.1 if num_prongs == 1 else 0.06
    prong_width = rng.lognormal(np.log(median_width), 0.35, size=num_jets)
    prong_of_particle = rng.integers(num_prongs, size=num_particles)
    scatter = rng.normal(size=(num_particles, 2)) * prong_width[jet_of_particle, None]
    offsets = prong_offsets[jet_of_particle, prong_of_particle] + scatter  # [num_particles, 2]
    deta = offsets[:, 0]
    dphi = offsets[:, 1]

    # The particles share their jet's pt unevenly.
    shares = rng.exponential(size=num_particles) ** 2 + 1e-3
    total_shares = np.bincount(jet_of_particle, weights=shares)
    jet_pt = rng.uniform(550, 650, size=num_jets)
    pt = shares / total_shares[jet_of_particle] * jet_pt[jet_of_particle]

    jet_eta = rng.uniform(-2, 2, size=num_jets)
    jet_phi = rng.uniform(-np.pi, np.pi, size=num_jets)
    eta = deta + jet_eta[jet_of_particle]
    phi = dphi + jet_phi[jet_of_particle]
    energy = pt * np.cosh(eta)

    particle_columns = {
        "part_px": pt * np.cos(phi),
        "part_py": pt * np.sin(phi),
        "part_pz": pt * np.sinh(eta),
        "part_energy": energy,
        "part_deta": deta,
        "part_dphi": dphi,
    }
    columns = {}
    for name, values in particle_columns.items():
        columns[name] = ak.unflatten(values.astype(np.float32), particle_counts)
    columns["jet_pt"] = jet_pt.astype(np.float32)
    columns["jet_energy"] = np.bincount(jet_of_particle, weights=energy).astype(np.float32)
    columns["label"] = np.full(num_jets, label)
    return ak.Array(columns)
