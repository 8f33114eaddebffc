# Molecules in Hugging Face's graph layout, as in ESOL: node_feat has each atom's atomic number, and
# edge_attr each bond's order. Bonds are stored one way. The label is the logarithm of the solubility.
_target_: jaggraph.EventDataModule
train: ???
batch_size: 32
define:
  element: node_feat[:, 0]
  ends: flatten(edge_index)
  bonds: sum(ends[None, :] == local_index(element)[:, None], axis=-1)
  order: edge_attr[:, 0]
event:
  y: y[0]
nodes:
  x:
    - element == 6
    - element == 7
    - element == 8
    - element == 16
    - element in [9, 17, 35, 53]
    - log(element)
    - bonds
  pos: null
  extra: {}
  cut: null
  sort_by: null
  limit: null
  keep: first
  standardize: false
edges:
  index: ["edge_index[0]", "edge_index[1]"]
  undirected: true
  attr: [order == 1, order == 1.5, order == 2, order == 3]
  k: null
  radius: null
  loop: false
  period: null
  cell: null
  pbc: null
  cut: null
  extra: {}
  on_device: false
  source: null
  target: null
