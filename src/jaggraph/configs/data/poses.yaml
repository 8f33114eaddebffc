# Crops of clips of (frames, 137, 2) keypoints from Hugging Face datasets, for model=gru.
_target_: jaggraph.EventDataModule
train: ???
batch_size: 32
event:
  y: clip # each clip is its own class; name your label here
nodes:
  x: pose
  pos: null
  extra: {}
  cut: null
  sort_by: null
  limit: 256 # frames
  keep: window # consecutive ones: from a random start in training, and the middle ones in evaluation
  standardize: false
pad:
  length: null
  multiple: 1
  side: right
  value: 0
  mode: constant
  channels_first: false
  bucket: false
