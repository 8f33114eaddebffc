# @package _global_
model:
  _target_: jaggraph.models.EventModel.for_data
  network: edgeconv
  outputs: null # the number of classes; null scans the labels
  width: 48
  depth: 2
  dropout: 0.0
  lr: 0.005
  weight_decay: 0.01
  k: 16 # where the batch has no edges, and in dynamic layers
  dynamic: false # layers after the first search the learned features
