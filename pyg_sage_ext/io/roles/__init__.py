"""Which column of a table is what. Where two readings fit, the table is asked about both."""
