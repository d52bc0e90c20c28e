"""Type inference and parsing of the cells of a column."""
