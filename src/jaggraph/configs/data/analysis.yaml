# Two classes of jets, each in files of its own, with a label and a weight that no column holds.
# cross_section is how often the class occurs in nature, in pb. generated is the number of simulated events.
defaults:
  - jets
  - _self_

train:
  qcd:
    files: ???
    define: {is_top: false, cross_section: 40.0, generated: 4000}
  top:
    files: ???
    define: {is_top: true, cross_section: 0.5, generated: 4000}
define:
  scale: 1.0 # multiplies all energies, so data.define.scale=1.02 raises them by 2%
  pt: scale * hypot(part_px, part_py)
  part_energy: scale * part_energy
  jet_pt: scale * jet_pt
  jet_energy: scale * jet_energy
  jet_mass: scale * jet_mass
cut: jet_pt > 570 and jet_mass > 40 and abs(jet_eta) < 2
event:
  y: is_top
  features: [log(jet_pt), log(jet_mass)]
nodes:
  standardize: true
standardize: [features]
reweight:
  by: group()
  shares: {qcd: 3, top: 1}
  base: cross_section / generated
