# ATLAS PHYSLITE, with the jets as nodes. Each jet's label says whether it came from a quark (0) or a gluon (1).
# A jet has a list of track counts and momenta, one for each vertex. The first is the main collision's.
_target_: jaggraph.EventDataModule
train: ???
batch_size: 16
define:
  pt: AnalysisJetsAuxDyn.pt / 1000
  parton: AnalysisJetsAuxDyn.PartonTruthLabelID
  tracks: AnalysisJetsAuxDyn.NumTrkPt500
  track_pt: AnalysisJetsAuxDyn.SumPtTrkPt500 / 1000
nodes:
  x:
    - log(pt)
    - AnalysisJetsAuxDyn.eta
    - tracks[:, 0]
    - sum(tracks, axis=-1)
    - track_pt[:, 0] / pt
  pos: [AnalysisJetsAuxDyn.eta, AnalysisJetsAuxDyn.phi]
  extra:
    y: where(parton > 0, parton == 21, -1)
  cut: pt > 20
  sort_by: -pt
  limit: null
  keep: first
  standardize: false
edges:
  k: 3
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
