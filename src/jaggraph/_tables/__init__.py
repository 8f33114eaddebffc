"""Opens a source, and makes events of tables: rows are grouped, tables joined and columns defined."""
