# @package _global_
model:
  _target_: jaggraph.models.EventModel.for_data
  network: gru
  outputs: null # the number of classes; null scans the labels
  width: 64
  depth: 2
  dropout: 0.0
  lr: 0.005
  weight_decay: 0.01

# Every key is unset, so that a data config may give one Pad, or one for each collection.
data:
  pad: {length: null, multiple: null, side: null, value: null, mode: null, channels_first: null, bucket: null}
