"""Readers for files that contain other files. Nothing is ever extracted to disk."""
