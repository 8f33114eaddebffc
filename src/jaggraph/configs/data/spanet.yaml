# SPANet's HDF5 layout: padded jets with a mask, and for each of six quarks the index of its jet, or -1.
# reindex follows that jet through the cut, the sort and the limit. The reference models cannot pick nodes, so
# give a model of your own, as docs/gallery.md does.
_target_: jaggraph.EventDataModule
train: ???
cut: sum(good) >= 4
define:
  pt: INPUTS.Source.pt
  eta: INPUTS.Source.eta
  phi: INPUTS.Source.phi
  good: INPUTS.Source.MASK and pt > 25 and abs(eta) < 2.5
event:
  t1_b: reindex(TARGETS.t1.b)
  t1_q1: reindex(TARGETS.t1.q1)
  t1_q2: reindex(TARGETS.t1.q2)
  t2_b: reindex(TARGETS.t2.b)
  t2_q1: reindex(TARGETS.t2.q1)
  t2_q2: reindex(TARGETS.t2.q2)
nodes:
  x: [log(pt), eta, sin(phi), cos(phi), INPUTS.Source.mass / pt, INPUTS.Source.btag]
  cut: good
  sort_by: -INPUTS.Source.btag # likely bottom quarks first, so that the limit keeps them
  standardize: true
  pos: null
  extra: {}
  limit: null
  keep: first
pad:
  length: 8
  multiple: 1
  side: right
  value: 0
  mode: constant
  channels_first: false
  bucket: false
