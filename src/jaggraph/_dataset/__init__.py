"""What a reader gives, and the files of a split as one dataset that is read in chunks."""
