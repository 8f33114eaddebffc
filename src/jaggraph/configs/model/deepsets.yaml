# @package _global_
model:
  _target_: jaggraph.models.EventModel.for_data
  network: deepsets
  outputs: null # the number of classes; null scans the labels
  width: 64
  depth: 2
  dropout: 0.0
  lr: 0.005
  weight_decay: 0.01
