"""The Hydra application `jaggraph-train`.

A run passes through these modules, in this order:

- `main` hands the command line to Hydra, once `command_line` has prepared it.
- `stages` finds the checkpoint, if there is one, and runs fit, validate, test or predict.
- `building` makes the data module, with `settings`, and the model, with `modules`.
"""
