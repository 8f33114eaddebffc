# ATLAS PHYSLITE, with each jet as an event whose nodes are the vertices that its tracks come from.
# The label is whether the jet came from the main collision, and not from one of the others at that moment.
_target_: jaggraph.EventDataModule
train: ???
batch_size: 32
explode: [AnalysisJetsAuxDyn.*]
cut: AnalysisJetsAuxDyn.pt > 20000
define:
  tracks: AnalysisJetsAuxDyn.NumTrkPt500
event:
  y: AnalysisJetsAuxDyn.PartonTruthLabelID > 0
  features: [log(AnalysisJetsAuxDyn.pt), abs(AnalysisJetsAuxDyn.eta)]
nodes:
  x: [tracks, AnalysisJetsAuxDyn.SumPtTrkPt500 / AnalysisJetsAuxDyn.pt, local_index(tracks) == 0]
  cut: tracks > 0
  pos: null
  extra: {}
  sort_by: null
  limit: null
  keep: first
  standardize: false
