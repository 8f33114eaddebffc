"""`PredictionWriter`: writes a model's predictions as Parquet, ROOT or HDF5, row for row with the input.

callback.py     Lightning's hooks. Begin here.
run.py          one `Trainer.predict` on one rank, which takes each batch through the next five
outputs.py      what `predict_step` returns, as Arrow rows
node_axes.py    the check that a dense output has no undeclared axis of nodes
drafts.py       those rows in a hidden folder, until an output file is whole
alignment.py    the drafts joined to the input's rows and nodes
formats.py      the joined tables as a file
destination.py  the names of the output files, and the checks that they harm no input
finished.py     `skip_existing`
"""
