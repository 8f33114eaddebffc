"""`cache=`: prepared events on disk, so that later epochs and runs need not decode or search again."""
