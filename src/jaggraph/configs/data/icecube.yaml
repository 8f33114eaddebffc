# IceCube's public pulses with DynEdge's features; the label is the neutrino's direction.
_target_: jaggraph.EventDataModule
train:
  files: ??? # the folder `train`
  group_by: event_id
  join:
    truth:
      files: ??? # train_meta.parquet
      key: event_id
    sensor:
      files: ??? # sensor_geometry.csv
      key: sensor_id
  define: {x: sensor.x, y: sensor.y, z: sensor.z, zenith: truth.zenith, azimuth: truth.azimuth}
node_budget: 200000 # a typical event has 60 pulses, and the largest 178,000
cut: count(time) >= 2
define: {}
event:
  y: [sin(zenith) * cos(azimuth), sin(zenith) * sin(azimuth), cos(zenith)]
  n_pulses: count(time)
  features: [log10(count(time))]
nodes:
  x: [x / 500, y / 500, z / 500, (time - 1e4) / 3e4, log10(charge) / 3, auxiliary]
  pos: [x / 500, y / 500, z / 500]
  extra: {}
  cut: null
  sort_by: null
  limit: null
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
