"""Which events each batch holds. This is arithmetic on integers, and reads no file.

The words, from small to large:

- A *unit* is what a plan counts. It is one event; or under a node budget, some events that fit one batch.
- A *lane* is some row groups, read from front to back. All lanes are read side by side.
- A *span* is some consecutive units of one lane.
- A *window* has a span of every lane. Its units are shuffled together, and cut into batches.
- A *pass* goes once through all the units of a named group. Without `mix` or `epoch_size`, it is an epoch.
- A *plan* lists one rank's windows.

`tests/order/test_examples.py` works through some small plans.
"""
