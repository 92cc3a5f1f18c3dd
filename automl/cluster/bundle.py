"""The bundle: a zip archive with the manifest, this package and the user's files.

Ray unpacks it on each node as the job's `working_dir`.
"""

import re
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from automl.cluster.manifest import MANIFEST_FILE, JobManifest, place_in_bundle
from automl.cluster.uploads import UploadManifest
from automl.cluster.user_files import files_under
from automl.config.reading import dump_job
from automl.config.schema import Job
from automl.errors import InputError

START_FILE = "automl_start.py"
UPLOAD_LIMIT = 100 * 2**20
"""The largest request that Ray's dashboard takes."""
_OLDEST_PYTHON = (3, 11)
_CHUNK_BYTES = 2**20
_INDEX_BYTES_PER_FILE = 64


def make_manifest(job: Job, uploads: UploadManifest, out: str | None) -> JobManifest:
    requirements = metadata.requires("automl-compress") or []
    return JobManifest(
        job=dump_job(job),
        out=out,
        moved={text: place_in_bundle(path) for text, path in uploads.moved.items()},
        working_folder=place_in_bundle(Path.cwd()),
        code_folders=tuple(map(place_in_bundle, dict.fromkeys(uploads.code_folders))),
        oldest_python=_OLDEST_PYTHON,
        requirements=tuple(each for each in requirements if not re.search(r"\bextra\b", each)),
        has_own_packages=bool(job.cluster.pip),
    )


def write_bundle(target: Path, manifest: JobManifest, uploads: UploadManifest) -> None:
    """Writes the archive. Raises InputError if it exceeds the upload limit."""
    with zipfile.ZipFile(target, "w") as archive:
        bundle = _Bundle(archive, target)
        archive.writestr(zipfile.ZipInfo(MANIFEST_FILE), manifest.dump())
        archive.writestr(zipfile.ZipInfo(f"{manifest.working_folder}/"), b"")
        bundle.add_package()
        for path, reason in uploads.sent().items():
            bundle.add(files_under(path), f"{reason} ({path})")


def describe_bundle(uploads: UploadManifest) -> str:
    """A line for each of the user's files and folders that is sent, with its size and reason."""
    lines = ["Sending these, which anyone who may submit to the cluster can read:"]
    for path, reason in uploads.sent().items():
        sizes = [each.stat().st_size for each in files_under(path)]
        count = f"{len(sizes):,} files, " if path.is_dir() else ""
        lines.append(f"  {shown(path)} ({count}{sum(sizes):,} bytes; {reason})")
    return "\n".join(lines)


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class _Bundle:
    """An archive being written. It has no file times, so Ray recognises one that it already has."""

    def __init__(self, archive: zipfile.ZipFile, target: Path) -> None:
        self._archive, self._target = archive, target
        self._names: set[str] = set()
        self._index_bytes = 0

    def add_package(self) -> None:
        """Adds automl itself, so that the job runs this release whatever the cluster has."""
        package = Path(__file__).parents[1]
        self._write(START_FILE, Path(__file__).with_name("start.py"), "this package")
        for path in files_under(package):
            if not path.is_relative_to(package / "zoo" / "demo"):
                self._write(path.relative_to(package.parent).as_posix(), path, "this package")

    def add(self, paths: Iterable[Path], what: str) -> None:
        for path in paths:
            self._write(place_in_bundle(path), path, what)

    def _write(self, name: str, path: Path, what: str) -> None:
        if name in self._names:
            return
        self._names.add(name)
        self._index_bytes += len(name.encode(errors="replace")) + _INDEX_BYTES_PER_FILE
        entry = zipfile.ZipInfo(name)
        entry.compress_type = zipfile.ZIP_DEFLATED
        try:
            with path.open("rb") as source, self._archive.open(entry, "w", force_zip64=True) as to:
                while self._room() > 0 and (chunk := source.read(_CHUNK_BYTES)):
                    to.write(chunk)
        except (OSError, UnicodeError) as error:
            raise InputError(f"{path} cannot be sent: {error}. Check the file.") from error
        if self._room() <= 0:
            raise InputError(
                f"With {what}, the job is over Ray's upload limit of {UPLOAD_LIMIT >> 20} MiB. "
                "Put large inputs in storage and name them by URI, such as s3://bucket/data, or "
                "copy them to the cluster's head and list that place in cluster.paths."
            )

    def _room(self) -> int:
        unwritten = self._index_bytes + 2**16  # The archive's index, and the file's buffer.
        return UPLOAD_LIMIT - self._target.stat().st_size - unwritten
