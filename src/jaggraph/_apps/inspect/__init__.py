"""`jaggraph inspect`: what unknown files hold, what will hurt, and a config to start from.

`command` runs these steps in order:

1. `reading` opens the files and samples their events. It hands each column on as NumPy arrays, in a
`profile.ColumnProfile`.
2. `findings` gathers what the sample shows, with the help of `collection` and `labels`.
3. `hazards` turns the findings into warnings.
4. `report` prints them as JSON or as text. With `--config`, `choices` and `splits` decide what to train on
   instead, and `config` writes that as YAML.

`names` says what a column's name suggests, and how to write it safely.
"""
