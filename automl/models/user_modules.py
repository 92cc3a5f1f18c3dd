"""Importing from a user's folder, without changing `sys.path` or writing into the folder.

It needs no torch, so that the commands that follow a cluster job start quickly.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType


class UserLoader(SourceFileLoader):
    """Compiles from source every time, so no `__pycache__` is read or written."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return self.source_to_code(self.source, self.path)

    def is_edited(self) -> bool:
        return Path(self.path).is_file() and self.get_data(self.path) != self.source


@dataclass(frozen=True)
class FolderFinder:
    """Finds the modules beside a user's file, and the package that the file is in."""

    folder: Path

    @property
    def top_package(self) -> Path:
        top = self.folder
        while (top / "__init__.py").is_file() and (top.parent / "__init__.py").is_file():
            top = top.parent
        return top

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None:
            spec = self._find_top_level(name)
        elif _is_users(sys.modules.get(name.rpartition(".")[0])):
            spec = PathFinder.find_spec(name, path)
        else:
            return None
        if spec is None:
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = UserLoader(name, spec.loader.path)
        if spec.submodule_search_locations is not None:
            # A namespace package would otherwise look for its folders on `sys.path` again.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        spec.loader_state = FolderFinder
        return spec

    def _find_top_level(self, name: str) -> ModuleSpec | None:
        if name in sys.stdlib_module_names or name == "automl":
            return None
        top = self.top_package
        in_package = name == top.name or (top / "__init__.py").is_file()
        for root in [self.folder, top.parent] if in_package else [self.folder]:
            spec = PathFinder.find_spec(name, [str(root)])
            # A folder of logs called `tensorboard` must not hide the library.
            if spec and (spec.origin or _holds_code(root / name)):
                return spec
        return None


def _holds_code(folder: Path) -> bool:
    return any(folder.glob("*.py")) or any(folder.glob("*/*.py"))


def _is_users(module: ModuleType | None) -> bool:
    spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
    return getattr(spec, "loader_state", None) is FolderFinder


def user_modules() -> list[ModuleType]:
    """The modules that another process cannot import by name, so must be pickled by value."""
    return [module for module in list(sys.modules.values()) if _is_users(module)]


def _location(spec: ModuleSpec) -> object:
    return spec.origin or spec.submodule_search_locations


def _set_aside(module: ModuleType) -> None:
    """Frees a module's name. Its classes move with it, so their instances still pickle."""
    name, alias = module.__name__, f"_automl_earlier_{id(module):x}"
    for value in list(vars(module).values()):
        if callable(value) and getattr(value, "__module__", None) == name:
            value.__module__ = alias
    sys.modules.pop(name, None)
    module.__name__ = alias
    sys.modules[alias] = module


def _under_own_names() -> list[tuple[ModuleType, ModuleSpec]]:
    return [
        (module, module.__spec__)
        for module in user_modules()
        if module.__spec__ and module.__spec__.name == module.__name__
    ]


def set_aside_user_modules() -> None:
    """Has each of the user's modules run again when it is next imported."""
    for module, _ in _under_own_names():
        _set_aside(module)


def _set_aside_outdated(finder: FolderFinder) -> None:
    """Makes way for this folder's modules where another job's, or an edited file's, are loaded."""
    for _, spec in _under_own_names():
        rival = None if "." in spec.name else finder.find_spec(spec.name)
        edited = isinstance(spec.loader, UserLoader) and spec.loader.is_edited()
        if edited or (rival and _location(rival) != _location(spec)):
            set_aside_user_modules()  # They import each other, so none can be kept.
            return


@contextmanager
def importing_from(folder: Path) -> Iterator[FolderFinder]:
    """The folder comes before installed packages, as for a script, and afterwards behind them."""
    finder = FolderFinder(folder)
    PathFinder.invalidate_caches()
    _set_aside_outdated(finder)
    sys.meta_path[:] = [finder, *(other for other in sys.meta_path if other != finder)]
    try:
        yield finder
    finally:
        # It stays for imports inside functions, ahead of the folders of earlier jobs.
        earlier = [f for f in sys.meta_path if isinstance(f, FolderFinder) and f != finder]
        installed = [f for f in sys.meta_path if not isinstance(f, FolderFinder)]
        sys.meta_path[:] = [*installed, finder, *earlier]
