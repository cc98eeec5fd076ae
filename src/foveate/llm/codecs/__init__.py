"""One codec for each vendor API format. Codecs perform no I/O."""
