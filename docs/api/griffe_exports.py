"""A Griffe extension that selects the public names for the API reference."""

from typing import Any

import griffe


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        """Export each name that `foveate/__init__.pyi` imports from a submodule.

        `foveate.__all__` is computed at import time, so static analysis cannot read it.
        """
        if pkg.name == "foveate":
            pkg.exports = [
                name
                for name, member in pkg.members.items()
                if isinstance(member, griffe.Alias) and member.target_path.startswith("foveate.")
            ]

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Remove special members such as `__slots__`, which Griffe treats as public."""
        for name, member in list(cls.members.items()):
            if member.is_special and name != "__init__":
                cls.del_member(name)
