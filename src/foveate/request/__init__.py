"""Builds one provider request from conversation state. Nothing here writes to the journal."""
