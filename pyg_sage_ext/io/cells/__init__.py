"""The one parser of cells, for files, data frames, prediction and `live.add`. It needs no database.

A column's `Cells` are its strings as written (None is empty), other Python values such as lists,
or a NumPy array of numbers, booleans or datetime64, which may be masked. A matrix holds vectors.

=========  ========================================================================================
spelling   `Spelling(decimal, missing, comma_locale, day_first)`. `distinct(cells, spelling)` gives
           the distinct texts and each row's place among them; `is_missing(text)` knows the usual
           marks. `CellError` holds a `Fault` for each doubtful column
columns    `read_columns({name: cells}, spelling, {name: kind})` gives a `Column` for each name.
           `read_numbers(cells, spelling, name)` and `read_times(...)` give float64, NaN if missing
kinds      Which kind a column has
ids        `read_ids(cells, spelling, name)` gives each cell's id, or "" if it holds none
numbers    One cell or many as numbers, and the decimal mark that a table shows
dates      `is_date(text)`, and a date's seconds in either order of day and month
lists      `items_of(text)`, `words_of(text)`, `vector_of(text)`
=========  ========================================================================================

Give feature columns as they were written, not cast: a model may know 1.10 as a category.
"""
