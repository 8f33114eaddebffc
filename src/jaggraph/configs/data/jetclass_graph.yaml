# JetClass as graphs, with the 17 features of Particle Transformer and ParticleNet.
# Pass model.outputs=10, or all labels are read first to count the classes.
_target_: jaggraph.EventDataModule
train: ???
batch_size: 512
epoch_size: 10240000
missing: 0
define:
  pt: hypot(part_px, part_py)
  scale: 1 # multiplies the momenta and energies
event:
  y: >-
    argmax([label_QCD, label_Hbb, label_Hcc, label_Hgg, label_H4q,
    label_Hqql, label_Zqq, label_Wqq, label_Tbqq, label_Tbl])
nodes:
  x:
    - clip((log(pt * scale) - 1.7) * 0.7, -5, 5)
    - clip((log(part_energy * scale) - 2.0) * 0.7, -5, 5)
    - clip((log(pt / jet_pt) + 4.7) * 0.7, -5, 5)
    - clip((log(part_energy / jet_energy) + 4.7) * 0.7, -5, 5)
    - clip((hypot(part_deta, part_dphi) - 0.2) * 4.0, -5, 5)
    - part_charge
    - part_isChargedHadron
    - part_isNeutralHadron
    - part_isPhoton
    - part_isElectron
    - part_isMuon
    - tanh(part_d0val)
    - clip(part_d0err, 0, 1)
    - tanh(part_dzval)
    - clip(part_dzerr, 0, 1)
    - part_deta
    - part_dphi
  pos: [part_deta, part_dphi]
  extra:
    vectors: [part_px * scale, part_py * scale, part_pz * scale, part_energy * scale]
  cut: null
  sort_by: null
  limit: 128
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
