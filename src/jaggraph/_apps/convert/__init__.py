"""`jaggraph convert`: ROOT files, tables of hits and Parquet files to event-per-row Parquet."""
