"""The store of overlay layers, and the layers that need no program to run: COPY, ADD and WORKDIR."""

import fcntl
import fnmatch
import os
import posixpath
import shutil
import stat
import tarfile
from collections.abc import Callable
from pathlib import Path

from lineal.environments.terminal.dockerfile import Copy
from lineal.environments.terminal.launch import Image, sandbox_user
from lineal.environments.terminal.text_files import read_text
from lineal.environments.terminal.tree import Tree
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash

FORMAT = 1
"""Part of every layer's name. Raise it when the same inputs would give other files."""


def open_store(cache_dir: Path) -> Path:
    """Each user has a store of their own, since the sandbox must own its files."""
    store = cache_dir.absolute() / f"layers-{sandbox_user()}"
    try:
        if not store.is_dir() or store.stat().st_uid != sandbox_user():
            store.mkdir(mode=0o700, parents=True, exist_ok=True)
            hand_over(store)
    except OSError as error:
        raise InputError(f"The sandbox's cache {store} cannot be made: {error.strerror}.") from None
    return store


def hand_over(path: Path) -> None:
    """Makes a tree the sandbox user's. An ordinary user owns it already."""
    if os.geteuid() == 0:
        os.lchown(path, sandbox_user(), sandbox_user())
        for parent, directories, files in os.walk(path):
            for name in directories + files:
                os.lchown(os.path.join(parent, name), sandbox_user(), sandbox_user())


def add_layer(image: Image, key: object, fill: Callable[[Path], None]) -> Image:
    """The image with one more layer, which `fill` writes into the folder it is given, unless it is cached.

    A layer appears whole or not at all, and is built once however many threads and processes want it.
    """
    name = content_hash(FORMAT, image.layers, key)[:20]
    layer, scratch = image.store / name, image.store / f"{name}.build"
    if not layer.is_dir():
        with open(image.store / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not layer.is_dir():
                _remove(scratch)
                try:
                    for part in ("upper", "work"):
                        (scratch / part).mkdir(parents=True)
                    (scratch / "upper").chmod(0o755)
                    hand_over(scratch)
                    fill(scratch / "upper")
                    (scratch / "upper").rename(layer)
                finally:
                    _remove(scratch)
    return Image(image.store, (name, *image.layers), image.borrowed)


def _remove(folder: Path) -> None:
    for parent, directories, _ in os.walk(folder):
        for path in (Path(parent, name) for name in directories):
            if not path.is_symlink():
                path.chmod(0o700)  # The overlay leaves one that nobody may enter.
    shutil.rmtree(folder, ignore_errors=True)


class LayerWriter:
    """Writes files into a new layer as if into the whole image: through its links, and keeping its modes."""

    def __init__(self, image: Image, layer: Path) -> None:
        self._layer, self._borrowed = layer, image.borrowed
        self._tree = Tree([bytes(layer), *(bytes(image.store / name) for name in image.layers)])

    def is_directory(self, path: str) -> bool:
        entry = self._tree.find(self._tree.resolve(os.fsencode(path), follow=True))
        return entry is not None and stat.S_ISDIR(entry.status.st_mode)

    def directory(self, path: str) -> Path:
        """Makes it, with its parents, and returns its place on the host."""
        made, place = b"", self._layer
        for name in filter(None, self._tree.resolve(os.fsencode(path), follow=True).split(b"/")):
            made, place = made + b"/" + name, place / os.fsdecode(name)
            entry = self._tree.find(made)
            if entry and not stat.S_ISDIR(entry.status.st_mode):
                raise ValueError(f"{os.fsdecode(made)} is not a directory")
            if os.fsdecode(made) in self._borrowed:
                raise ValueError(
                    f'{os.fsdecode(made)} is the host\'s, and read-only. Set sandbox.root to "debian"'
                )
            if not place.is_dir():
                place.mkdir()
                place.chmod(stat.S_IMODE(entry.status.st_mode) | 0o700 if entry else 0o755)
        return place

    def _vacate(self, path: str) -> Path:
        place = self.directory(posixpath.dirname(path)) / posixpath.basename(path)
        place.unlink(missing_ok=True)
        return place

    def write(self, path: str, text: str, mode: int = 0o644) -> None:
        place = self._vacate(path)
        place.write_text(text, encoding="utf-8")
        place.chmod(mode)

    def link(self, path: str, target: str) -> None:
        self._vacate(path).symlink_to(target)

    def copy(self, source: Path, path: str, mode: int | None, wanted: Callable[[Path], bool]) -> None:
        if source.is_symlink():
            self.link(path, os.readlink(source))
        elif source.is_dir():
            self.directory(path)
            for child in filter(wanted, sorted(source.iterdir())):
                self.copy(child, posixpath.join(path, child.name), mode, wanted)
        elif source.is_file():
            place = self._vacate(path)
            shutil.copyfile(source, place)
            place.chmod(stat.S_IMODE(source.stat().st_mode) if mode is None else mode)


def replay_copy(step: Copy, context: Path, writer: LayerWriter) -> None:
    """Raises `ValueError` with what is wrong."""
    if step.text is not None:
        writer.write(step.target, step.text, step.mode or 0o644)
    elif not step.sources:
        writer.directory(step.target)
    wanted = _not_ignored(context)
    for pattern in step.sources:
        relative = posixpath.normpath("/" + pattern).lstrip("/")
        matches = list(filter(wanted, sorted(context.glob(relative)))) if relative else [context]
        if not matches:
            raise ValueError(f"{pattern} is not in {context}")
        for match in matches:
            source = match.resolve()
            if not source.is_relative_to(context.resolve()):
                raise ValueError(f"{pattern} is a link that leads out of {context}")
            if step.unpack and source.is_file() and tarfile.is_tarfile(source):
                raise ValueError("ADD of an archive is not supported: COPY it, and unpack it with RUN")
            into = source.is_file() and (step.target.endswith("/") or writer.is_directory(step.target))
            writer.copy(
                source, posixpath.join(step.target, match.name) if into else step.target, step.mode, wanted
            )


def _not_ignored(context: Path) -> Callable[[Path], bool]:
    """.dockerignore, in which the last line that matches decides."""
    path = context / ".dockerignore"
    lines = [line.strip() for line in read_text(path).split("\n")] if path.exists() else []
    rules = [
        (line.startswith("!"), posixpath.normpath(line.lstrip("!/"))) for line in lines if line[:1] not in "#"
    ]

    def matches(name: str, pattern: str) -> bool:
        if "**" in pattern:
            return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern.replace("**/", ""))
        return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)

    def wanted(file: Path) -> bool:
        name = os.path.relpath(file, context)
        return next((keep for keep, pattern in reversed(rules) if matches(name, pattern)), True)

    return wanted
