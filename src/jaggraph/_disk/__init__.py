"""Files of our own on the local disk, which can always be made again."""
