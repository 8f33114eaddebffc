# JetClass-II: the JetClass tensors, with four-vectors scaled to a jet of 500 GeV.
# Pass model.outputs=188, or all labels are read first to count the classes.
defaults:
  - jetclass
  - _self_

cut: 200 < jet_pt < 2500 and 20 < jet_sdmass < 500
define:
  scale: 500 / jet_pt
event:
  y: jet_label
