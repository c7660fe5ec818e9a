"""Puts one file or folder in another's place, by renames that can be repeated or reversed after a crash."""

import os
from contextlib import suppress
from pathlib import Path

from triton_operator.repository import files
from triton_operator.repository.record import Placed


class JournalMismatch(Exception):
    """Something that the journal needs was removed by hand."""


def inode_of(path: Path) -> int | None:
    try:
        return path.lstat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


def install(live: Path, arriving: Placed, leaving: Placed, state: Path) -> None:
    """Makes `arriving` live and sends `leaving` home, from wherever an earlier attempt stopped.

    An entry that is not at its home is live. That holds on a restored copy too, whose inodes are new.
    """
    source, aside = state / arriving.home, state / leaving.home
    present = inode_of(live)
    # Only inodes reveal a crash straight after an exchange, which leaves an entry at the other's home.
    for inside, outside, home, other in (
        (arriving, leaving, aside, source),
        (leaving, arriving, source, aside),
    ):
        if present and outside.inode and (present, inode_of(other)) == (inside.inode, outside.inode):
            os.rename(other, home)

    if arriving.inode is None:
        if present is None or leaving.inode is None or os.path.lexists(aside):
            return
    elif not os.path.lexists(source):
        if present is None or (present == leaving.inode and not os.path.lexists(aside)):
            raise JournalMismatch(live)
        return
    elif not live.parent.is_dir():
        raise JournalMismatch(live)
    elif present == arriving.inode == inode_of(source):  # the second name that link_aside gave it
        return

    if present is not None:
        aside.parent.mkdir(parents=True, exist_ok=True)
    if arriving.inode is None:
        os.rename(live, aside)
    else:
        _touch(source, live)
        if present is None:
            os.rename(source, live)
        else:
            _replace(live, source, aside)
    files.flush(live.parent)


def _replace(live: Path, source: Path, aside: Path) -> None:
    if files.exchange(source, live):
        os.rename(source, aside)
        return
    if live.is_file() and source.is_file():
        link_aside(live, aside)
    else:
        os.rename(live, aside)
    os.rename(source, live)


def link_aside(live: Path, aside: Path) -> None:
    """A second name lets a file be renamed over, so that a config is never absent."""
    aside.unlink(missing_ok=True)
    try:
        os.link(live, aside)
    except PermissionError:
        os.rename(live, aside)


def _touch(entry: Path, live: Path) -> None:
    """Triton ignores a tree that is no newer than the one it has loaded, and still answers 200.

    A version that has no namesake in the directory that it replaces is left alone, which spares it a reload.
    """
    children = list(entry.iterdir()) if entry.is_dir() else []
    if live.is_dir():
        children = [path for path in children if path.name.isdigit() and (live / path.name).exists()]
    for path in (entry, *children):
        status = path.lstat()
        # Only the ctime moves: the record has the mtime. An adopted file may belong to another user.
        with suppress(PermissionError):
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
