# Crystals in extended XYZ, for an interatomic potential of your own. Units are eV and Å.
_target_: jaggraph.EventDataModule
train: ???
node_budget: 500
define:
  # Each element's energy, from a least-squares fit to 1,000 crystals of MPtrj. Fit them to your own data.
  reference: >-
    lookup(numbers, {1: -3.46, 3: -2.28, 4: -9.81, 5: -7.51, 6: -8.39, 7: -7.58, 8: -7.40, 9: -5.06,
    11: -1.98, 12: -1.46, 13: -4.45, 14: -6.24, 15: -6.24, 16: -5.33, 17: -2.95, 19: -1.99, 20: -2.95,
    21: -7.91, 22: -10.04, 23: -8.80, 24: -9.62, 25: -8.71, 26: -7.34, 27: -6.51, 28: -5.47, 29: -2.96,
    30: -1.40, 31: -3.22, 32: -4.79, 33: -4.62, 34: -4.50, 35: -2.66, 36: 10.38, 37: -2.38, 38: -2.77,
    39: -7.60, 40: -10.50, 41: -10.29, 42: -9.88, 43: -3.81, 44: -6.23, 45: -6.93, 46: -5.19, 47: -1.84,
    48: -1.10, 49: -2.72, 50: -3.28, 51: -3.80, 52: -3.67, 53: -2.09, 55: -3.53, 56: -4.80, 57: -8.08,
    58: -7.54, 59: -7.34, 60: -6.47, 61: -4.56, 62: -7.77, 63: -11.72, 64: -16.75, 65: -7.30, 66: -5.60,
    67: -6.96, 68: -5.61, 69: -7.04, 70: -3.33, 71: -5.97, 72: -9.18, 73: -13.28, 74: -9.22, 75: -12.27,
    76: -2.81, 77: -8.12, 78: -5.80, 79: -2.94, 80: 1.14, 81: -1.33, 82: -3.40, 83: -3.01, 89: -3.36,
    90: -10.87, 91: -14.33, 92: -12.75, 93: -15.43, 94: -16.50})
event:
  energy: float64(energy - sum(reference))
  stress: stress
nodes:
  x: numbers
  pos: positions
  extra: {forces: forces}
  cut: null
  sort_by: null
  limit: null
  keep: first
  standardize: false
edges:
  radius: 5.0
  cell: cell
  pbc: pbc
  k: null
  loop: false
  undirected: false
  period: null
  cut: null
  attr: []
  extra: {}
  on_device: false
  source: null
  target: null
  index: null
