# A neutrino telescope simulated with Prometheus, whose hits have no charge. First run:
#   jaggraph convert hits/total -o events --group-by event_no --join hits/mc_truth:event_no
defaults:
  - icecube
  - _self_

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
