# ELAsTiCC alerts as Spark writes them: static columns and a list of structs, for model=gru.
# The label is the redshift, which is -9 where it is unknown.
_target_: jaggraph.EventDataModule
train: ???
cut: diaObject.z_final > 0
event:
  y: diaObject.z_final
  features: [diaObject.mwebv, arcsinh(diaSource.psFlux), log(diaSource.psFluxErr)]
nodes:
  x:
    - prvDiaSources.midPointTai - diaSource.midPointTai
    - arcsinh(prvDiaSources.psFlux)
    - log(prvDiaSources.psFluxErr)
    - code(prvDiaSources.filterName, ["u", "g", "r", "i", "z", "Y"])
  pos: null
  extra: {}
  cut: null
  sort_by: prvDiaSources.midPointTai
  limit: 128
  keep: last
  standardize: false
pad:
  length: null
  multiple: 1
  side: right
  value: 0
  mode: constant
  channels_first: false
  bucket: false
