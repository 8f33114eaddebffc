# CMS NanoAOD, with jets and muons as two collections.
# The label is the kind of quark that each jet came from: light, charm or bottom.
_target_: jaggraph.EventDataModule
train: ???
event:
  features: [log1p(MET_pt), log1p(MET_sumEt)]
nodes:
  jet:
    x: [log(Jet_pt), Jet_eta, sin(Jet_phi), cos(Jet_phi), Jet_mass / Jet_pt, Jet_nConstituents, Jet_chHEF]
    pos: [Jet_eta, Jet_phi]
    extra:
      y: code(Jet_hadronFlavour, [0, 4, 5])
    cut: Jet_pt > 15
    sort_by: -Jet_pt
    limit: 16
    keep: first
    standardize: false
  muon:
    x: [log(Muon_pt), Muon_eta, sin(Muon_phi), cos(Muon_phi), Muon_charge, Muon_pfRelIso04_all]
    pos: [Muon_eta, Muon_phi]
    extra: {}
    cut: null
    sort_by: -Muon_pt
    limit: 4
    keep: first
    standardize: false
edges:
  near_jet:
    k: 4
    radius: null
    loop: false
    undirected: false
    period: [null, 2*pi]
    cell: null
    pbc: null
    cut: null
    attr: []
    extra: {}
    on_device: false
    source: null
    target: jet
    index: null
  near_muon:
    k: 2
    radius: null
    loop: false
    undirected: false
    period: [null, 2*pi]
    cell: null
    pbc: null
    cut: null
    attr: []
    extra: {}
    on_device: false
    source: null
    target: muon
    index: null
