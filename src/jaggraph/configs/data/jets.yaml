# Jets with JetClass-style particle columns and an integer "label".
_target_: jaggraph.EventDataModule
train: null # generates toy jets
batch_size: 64
define:
  pt: hypot(part_px, part_py)
event:
  y: label
nodes:
  x:
    - log(pt)
    - log(part_energy)
    - log(pt / jet_pt)
    - log(part_energy / jet_energy)
    - hypot(part_deta, part_dphi)
    - part_deta
    - part_dphi
  pos: [part_deta, part_dphi]
  extra: {}
  cut: null
  sort_by: null
  limit: null
  keep: first
  standardize: false
edges:
  k: 16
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
