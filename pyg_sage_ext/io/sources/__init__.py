"""A path, a data frame or an array becomes a `Table` of cells."""
