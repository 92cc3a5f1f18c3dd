"""The files that a user's code needs, and those that it only mentions."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from automl.cluster.watching import Reads
from automl.errors import InputError
from automl.models.user_modules import FolderFinder

_LONGEST_NAME = 255
_INIT = "__init__.py"


def files_under(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Walks a path, through links. Leaves out hidden files, bytecode and virtual environments."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:
        try:
            entries = sorted(path.iterdir())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check it.") from error
        for entry in entries:
            if not entry.name.startswith(".") and not _is_generated(entry):
                yield from files_under(entry, above | {real})


def _is_generated(path: Path) -> bool:
    return path.is_dir() and (path.name == "__pycache__" or (path / "pyvenv.cfg").exists())


@dataclass
class CodeFiles:
    """A user's modules that the job imports, and the other files that they mention or read."""

    modules: set[Path] = field(default_factory=set)
    mentioned: set[Path] = field(default_factory=set)
    """What a string or an import inside a function names. That may be a key, and never be used."""
    read: set[Path] = field(default_factory=set)
    """What the job was seen to read of that."""

    def add_module(self, name: str, folder: Path) -> None:
        """Adds a module and the packages above it, if it is one of the user's in this folder."""
        for path in _module_files(name, folder):
            self.add_file(path, folder)

    def add_file(self, path: Path, folder: Path) -> None:
        """Adds a file and all that importing it imports from `folder`."""
        if path in self.modules:
            return
        self.modules.add(path)
        for parent in takewhile(lambda each: (each / _INIT).is_file(), path.parents):
            self.add_file(parent / _INIT, folder)
        for node, is_certain in _walk(_parsed(path), is_certain=True):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.mentioned.update(named_by(node.value, (path.parent, Path.cwd())))
            for imported in _imported_by(node, path, folder):
                if is_certain:
                    self.add_file(imported, folder)
                else:
                    self.mentioned.add(imported)

    def add_reads(self, reads: Reads, folders: Sequence[Path]) -> None:
        """Adds the modules of these folders that were imported, and what was read."""
        libraries = (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1])
        for path in sorted(reads.modules):
            is_library = "-packages" in str(path) or any(map(path.is_relative_to, libraries))
            folder = next(filter(path.is_relative_to, folders), None)
            if folder and not is_library and path.is_file():
                self.add_file(path, folder)
        for path in self.mentioned:
            # The job may go on to read any file of a folder that it lists. Importing lists too.
            has_code = any(each.is_relative_to(path) for each in self.modules)
            listed = [each for each in reads.folders if each.is_relative_to(path) and not has_code]
            opened = [each for each in reads.files if each.is_relative_to(path)]
            seen = {each for each in (*listed, *opened) if _is_visible(each, path)} - self.modules
            self.read |= {each for each in seen if seen.isdisjoint(each.parents)}


def _is_visible(path: Path, above: Path) -> bool:
    names = path.relative_to(above).parts
    return path.exists() and not any(each.startswith((".", "__pycache__")) for each in names)


def _module_files(name: str, folder: Path) -> Iterator[Path]:
    top, *inner = name.split(".")
    spec = FolderFinder(folder).find_spec(top) if top.isidentifier() else None
    if spec is not None:
        yield from [Path(spec.origin)] if spec.origin else ()
        yield from _files_within(map(Path, spec.submodule_search_locations or ()), inner)


def _files_within(packages: Iterable[Path], names: Sequence[str]) -> Iterator[Path]:
    """The files of the submodule `names[0]`, of its submodule `names[1]`, and so on."""
    for package in packages if names else ():
        own = (package / names[0] / _INIT, package / f"{names[0]}.py")
        yield from list(filter(Path.is_file, own))[:1]
        yield from _files_within([package / names[0]], names[1:])


def _imported_by(node: ast.AST, path: Path, folder: Path) -> Iterator[Path]:
    for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
        name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
        if level := getattr(node, "level", 0):
            yield from _files_within(path.parents[level - 1 : level], name.split("."))
        else:
            yield from _module_files(name, folder)


def _walk(node: ast.AST, *, is_certain: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Each node, and whether importing the file runs it."""
    yield node, is_certain
    is_script = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
    waits = is_script or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, is_certain=is_certain and not waits)


def named_by(text: str, bases: Iterable[Path]) -> Iterator[Path]:
    """The existing paths that a relative name may mean. Never hidden ones, which hold secrets."""
    parts = Path(text).parts
    if not parts or len(text) > _LONGEST_NAME or Path(text).is_absolute():
        return
    if any(part.startswith(".") and part != ".." for part in parts):
        return
    for base in bases:
        path = Path(os.path.normpath(base / text))
        with suppress(OSError, ValueError):
            if path.exists() and not base.is_relative_to(path):
                yield path


def _parsed(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):  # Importing it gives the better message.
        return ast.Pass()
