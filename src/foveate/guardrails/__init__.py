"""Guardrails: scanners for text and images, and reversible redaction."""
