"""Incremental requests: the server retains a conversation, and receives only its new turns."""
