"""Pure functions that extract, index and search the text of a file's pages."""
