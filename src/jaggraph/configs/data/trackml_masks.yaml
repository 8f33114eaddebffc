# TrackML as set prediction: a mask of particles by hits. Lengths are in mm.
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
  # A particle is described by its first hit in the file. The id 0 is noise.
  is_first: index_of(particle_id, particle_id) == local_index(particle_id) and particle_id != 0
nodes:
  hit:
    x: [eta, sin(phi), cos(phi), r / 100]
    pos: null
    extra: {}
    cut: null
    sort_by: null
    limit: null
    keep: first
    standardize: false
  particle:
    x: ["eta[is_first]", "sin(phi[is_first])", "cos(phi[is_first])", "r[is_first] / 100"]
    pos: null
    extra: {}
    cut: null
    sort_by: null
    limit: null
    keep: first
    standardize: false
edges:
  made:
    source: hit
    target: particle
    index: ["local_index(particle_id)", "index_of(particle_id, particle_id[is_first])"]
    k: null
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
pad:
  length: null
  multiple: 1
  side: right
  value: 0
  mode: constant
  channels_first: false
  bucket: false
