# A neutrino telescope simulated with Prometheus, whose hits have no charge.
defaults:
  - icecube
  - _self_

train:
  group_by: event_no
  join:
    truth: {key: event_no}
    sensor: null # the hits have their positions
  define:
    {injection_zenith: truth.injection_zenith, injection_azimuth: truth.injection_azimuth,
     x: null, y: null, z: null, zenith: null, azimuth: null}
node_budget: 10000
define:
  x: sensor_pos_x
  y: sensor_pos_y
  z: sensor_pos_z
  time: t
  zenith: injection_zenith
  azimuth: injection_azimuth
nodes:
  x: [x / 500, y / 500, z / 500, (time - 1e4) / 3e4]
