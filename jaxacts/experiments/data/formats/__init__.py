"""One module per file format.

Each has `DESCRIPTION`, `read_dataset(directory, image_size)` and `has_dataset(directory)`, which
is also true of an incomplete dataset so that the error can name the missing file.
"""
