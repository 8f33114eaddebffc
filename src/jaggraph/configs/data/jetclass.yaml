# JetClass as weaver's padded tensors: x (B, 17, 128), pos (B, 2, 128) and vectors (B, 4, 128).
# Pass model.outputs=10, or all labels are read first to count the classes.
defaults:
  - jetclass_graph
  - _self_

nodes:
  limit: null # pad.length limits the particles
edges: null
pad:
  length: 128
  multiple: 1
  side: right
  value: 0
  mode: wrap
  channels_first: true
  bucket: false
