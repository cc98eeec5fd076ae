"""Ingestion, cached conversion, scanning and access control. Nothing here depends on a run."""
