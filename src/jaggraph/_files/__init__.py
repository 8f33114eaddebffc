"""Where files lie and how their bytes are fetched, and our own store on the local disk."""
