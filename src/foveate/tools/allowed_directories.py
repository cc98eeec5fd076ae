"""Confines the paths that a model supplies to a set of directories."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from foveate.core.attachments import check_size

_OUTSIDE_MESSAGE = "That path is outside the allowed directories."
# If the file is replaced after the path check, do not follow a symlink or block on a FIFO.
_SAFE_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class PathDeniedError(Exception):
    """The path may not be read. The message is written for the model and omits the path."""


class AllowedDirectories:
    """Resolves, lists and reads paths under some directories.

    Args:
        directories: The allowed directories. They may themselves be hidden.
        include_hidden: Whether to allow names under them that start with a dot.

    Attributes:
        roots: The resolved directories, each under a unique name.

    Raises:
        ValueError: `directories` is empty, or one of its items is not a directory.
    """

    def __init__(
        self, directories: Sequence[str | os.PathLike[str]], *, include_hidden: bool = False
    ) -> None:
        if not directories:
            raise ValueError("At least one directory is required, got none.")
        self._include_hidden = include_hidden
        self.roots: dict[str, Path] = {}
        for position, directory in enumerate(directories, 1):
            root = Path(os.path.realpath(os.path.expanduser(directory)))
            if not os.path.isdir(root):
                raise ValueError(f"Argument {position}, {root.name!r}, is not a directory.")
            name = root.name or "root"
            while name in self.roots:
                name += f"-{position}"
            self.roots[name] = root

    def resolve_path(self, path: str | os.PathLike[str]) -> Path:
        """Return the absolute form of `path` without symlinks. The result may not exist.

        Args:
            path: An absolute path, or a relative one. With several roots, a relative path starts
                with a root's name.

        Raises:
            PathDeniedError: The path is hidden, or resolves outside the roots.
        """
        path = Path(path)
        if len(self.roots) == 1 or path.is_absolute():
            path = next(iter(self.roots.values())) / path
        elif path.parts and path.parts[0] in self.roots:
            path = self.roots[path.parts[0]].joinpath(*path.parts[1:])
        else:
            raise PathDeniedError(f"The path must start with one of {', '.join(self.roots)}.")
        # At a symlink loop, `realpath` stops resolving and only normalises the remainder. If a
        # second pass leaves the path unchanged, the path contains no resolvable symlink.
        resolved = Path(os.path.realpath(path))
        is_resolved = resolved == Path(os.path.realpath(resolved))
        if not is_resolved or not any(map(resolved.is_relative_to, self.roots.values())):
            raise PathDeniedError(_OUTSIDE_MESSAGE)
        if self._is_excluded(resolved) or self._is_excluded(Path(os.path.normpath(path))):
            raise PathDeniedError("That path is hidden, and hidden files are excluded.")
        return resolved

    def list_directory(self, directory: Path) -> Iterator[Path]:
        """Yield the allowed entries of a directory that `resolve_path` returned, sorted by name."""
        for entry in sorted(directory.iterdir()):
            try:
                self.resolve_path(entry)
            except PathDeniedError:
                continue
            yield entry

    def read_bytes(self, path: Path) -> bytes:
        """Return the content of a file that `resolve_path` returned.

        Raises:
            PathDeniedError: It is not a regular file, or was replaced while it was being opened.
            MediaLimitError: The file exceeds 256 MiB.
            OSError: The file cannot be read. The error contains the path.
        """
        if not stat.S_ISREG((file_stat := path.stat()).st_mode):
            raise PathDeniedError("That is not a regular file.")
        check_size(file_stat.st_size, None)
        with open(
            path, "rb", opener=lambda name, flags: os.open(name, flags | _SAFE_OPEN_FLAGS)
        ) as file:
            is_same_file = os.path.samestat(file_stat, os.fstat(file.fileno()))
            if self.resolve_path(path) != path or not is_same_file:
                raise PathDeniedError("The file changed while it was being opened. Try again.")
            return file.read()

    def _is_excluded(self, path: Path) -> bool:
        """Whether `path` has a hidden component below the innermost root that contains it."""
        roots = filter(path.is_relative_to, self.roots.values())
        parts = min((path.relative_to(root).parts for root in roots), key=len, default=())
        return not self._include_hidden and any(part.startswith(".") for part in parts)
