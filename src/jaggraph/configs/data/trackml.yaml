# TrackML as edge classification: do two hits belong to one particle? Lengths are in mm.
_target_: jaggraph.EventDataModule
train:
  files: ??? # 'FOLDER/*-hits.csv'
  group_by: file()
  join:
    truth:
      files: ??? # 'FOLDER/*-truth.csv'
      key: [file(), hit_id]
  define: {particle_id: truth.particle_id}
val: null # with more than a few events, set a fraction
batch_size: 1
epoch_size: 100 # events, which are repeated if there are fewer
define:
  r: hypot(x, y)
  phi: arctan2(y, x)
  eta: arcsinh(z / r)
  dr: target(r) - source(r)
  dphi: delta_phi(target(phi), source(phi))
  dz: target(z) - source(z)
  deta: target(eta) - source(eta)
  slope: dphi / dr
  z0: source(z) - source(r) * dz / dr
nodes:
  x: [r, z, eta]
  pos: [eta, phi]
  extra: {}
  cut: null
  sort_by: null
  limit: null
  keep: first
  standardize: false
edges:
  radius: 0.25
  period: [null, 2*pi]
  cell: null
  pbc: null
  cut: 0 < dr < 200 and abs(slope) < 0.002 and abs(z0) < 200
  attr: [dr, dphi, dz, deta, slope, z0]
  extra:
    edge_label: source(particle_id) == target(particle_id) != 0 # 0 is noise
  k: null
  loop: false
  undirected: false
  on_device: false
  source: null
  target: null
  index: null
