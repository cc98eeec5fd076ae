"""Translation between the vendors' own tools and their neutral forms. It performs no I/O."""
