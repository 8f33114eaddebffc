# CMS NanoAOD, with electrons, muons, jets and the missing momentum as one set of nodes. Jets near an
# electron or a muon are dropped. The label is whether the collision itself made a quark or a gluon.
# data.define.fold picks one of five folds.
_target_: jaggraph.EventDataModule
train: ???
val: ${.train}
cut:
  train: hash(event) % 5 != fold
  val: hash(event) % 5 == fold
define:
  fold: 0
  lepton_eta: concat(Electron_eta, Muon_eta)
  lepton_phi: concat(Electron_phi, Muon_phi)
  deta: lepton_eta[None, :] - Jet_eta[:, None]
  dphi: delta_phi(lepton_phi[None, :], Jet_phi[:, None])
  isolated: all(hypot(deta, dphi) >= 0.4, axis=-1)
  pt: concat(Electron_pt, Muon_pt, Jet_pt[isolated], MET_pt)
  eta: concat(lepton_eta, Jet_eta[isolated], 0.0)
  phi: concat(lepton_phi, Jet_phi[isolated], MET_phi)
  kind: concat(full_like(Electron_pt, 0), full_like(Muon_pt, 1), full_like(Jet_pt[isolated], 2), 3)
event:
  y: LHE_Njets > 0
reweight:
  by: LHE_Njets > 0
  base: genWeight
nodes:
  x: [log(pt), eta, sin(phi), cos(phi), kind == 0, kind == 1, kind == 2, kind == 3]
  pos: [eta, phi]
  extra: {}
  cut: null
  sort_by: null
  limit: null
  keep: first
  standardize: false
edges:
  k: 4
  period: [null, 2*pi]
  cell: null
  pbc: null
  radius: null
  loop: false
  undirected: false
  cut: null
  attr: []
  extra: {}
  on_device: false
  source: null
  target: null
  index: null
