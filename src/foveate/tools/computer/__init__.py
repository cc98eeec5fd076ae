"""Computer use: the tool, the protocol that it drives, and an implementation for Playwright."""
