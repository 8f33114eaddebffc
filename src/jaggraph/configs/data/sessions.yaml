# Shopping sessions as Transformers4Rec's examples store them, for model=gru or model=transformer.
# The label is the last item. The nodes are the latest 20 clicks before it, padded in front.
_target_: jaggraph.EventDataModule
train: ???
cut: count(items) >= 2
define:
  items: col("item_id/list")
  seconds: col("ts/list")
  age: col("timestamp/age_days/list")
event:
  y: items[-1]
nodes:
  x: ["log1p(seconds[:-1] - seconds[0])", "age[:-1]"]
  extra:
    item: items[:-1] # for a model with an embedding
  keep: last
  pos: null
  cut: null
  sort_by: null
  limit: null
  standardize: false
pad:
  length: 20
  side: left
  multiple: 1
  value: 0
  mode: constant
  channels_first: false
  bucket: false
