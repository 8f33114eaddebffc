# Later entries win: a model may ask for padding, and the data config has the last word.
defaults:
  - _self_
  - model: edgeconv
  - data: jets
  - trainer: default
  - override hydra/job_logging: none

stage: fit # fit, validate, test or predict
ckpt_path: null # a checkpoint, or "last" for that of the run folder
init_from: null # a checkpoint to fine-tune: its weights and scaling, with a new optimiser, order and data
seed: 0
checkpoint_every_n_steps: 200 # last.ckpt is also written after every epoch
toy_folder: outputs/toy_jets # where jets are generated when data.train is null

# Every argument of EventDataModule; null is unset.
data:
  _target_: jaggraph.EventDataModule
  train: ???
  val: 0.1
  test: null
  predict: null
  separate_groups: null
  nodes: null
  event: null
  define: null
  explode: null
  cut: null # or one for each split: {all: ..., train: ..., val: ...}
  edges: null
  pad: null
  missing: null
  standardize: null # event tensors, such as [features, y]
  reweight: null
  batch_size: null # or one for each split: {train: ..., all: ...}
  drop_last: null
  node_budget: null
  fixed_shapes: null
  shuffle_buffer: null
  mix: null
  epoch_size: null
  seed: ${seed}
  if_changed: null
  num_workers: null
  cache: null
  storage_options: null
  transform: null
  columns: null
  augment: null
  graph_transform: null
  batch_transform: null

predictions:
  path: null # predictions.parquet in the run folder; with {stem}, a file for each input
  per_node: null # all outputs of a model that has a target per node
  per_edge: null # the same for a target per edge
  per_pair: null # outputs that are [B, L, L, ...]; over two collections, {output: [first, second]}
  columns: [] # input columns to copy along
  overwrite: false
  skip_existing: false

hydra:
  # Hydra would save credentials with the config. The application saves config.yaml without them.
  output_subdir: null
  job:
    name: train
    chdir: false
  help:
    app_name: jaggraph-train
    header: |
      jaggraph-train: trains a model on events.

        jaggraph-train                                      toy jets
        jaggraph-train data=my.yaml model=transformer       your own data config
        jaggraph-train stage=predict ckpt_path=last.ckpt data.predict=events.parquet
