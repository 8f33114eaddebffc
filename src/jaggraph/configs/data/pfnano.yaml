# CMS PFNano. Each jet over 20 GeV is an event, whose nodes are its particles (PFCands).
# The label says whether the jet came from a quark (0) or from a gluon (1).
_target_: jaggraph.EventDataModule
train: ???
val: 0.2
explode: [Jet_*]
cut: Jet_pt > 20
define:
  link: JetPFCands_pFCandsIdx
  pt: PFCands_pt[link]
  deta: PFCands_eta[link] - Jet_eta
  dphi: delta_phi(PFCands_phi[link], Jet_phi)
event:
  y: where(Jet_partonFlavour == 0, -1, Jet_partonFlavour == 21) # a flavour of 0 is unknown
  features: [log(Jet_pt), abs(Jet_eta)]
nodes:
  x: [log(pt / Jet_pt), deta, dphi, "PFCands_charge[link]", "PFCands_puppiWeight[link]"]
  pos: [deta, dphi]
  cut: JetPFCands_jetIdx == subentry()
  sort_by: -pt
  limit: 64
  extra: {}
  keep: first
  standardize: false
edges:
  k: 8
  radius: null
  loop: false
  undirected: false
  period: null
  cell: null
  pbc: null
  cut: null
  attr: []
  extra: {}
  on_device: false
  source: null
  target: null
  index: null
