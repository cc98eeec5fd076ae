"""Lets a model work with a file that it has not read: previews, search, SQL and citations."""
