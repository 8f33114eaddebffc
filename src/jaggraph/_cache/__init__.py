"""What is kept on disk to spare later epochs and runs work: prepared events, indexes and statistics."""
