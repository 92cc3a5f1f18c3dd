"""What comes with a pretrained transformers model beside its weights, such as its tokenizer."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from automl.config.schema import Job
from automl.data.tokens import TOKENIZER_FILE
from automl.models.huggingface import quiet_transformers
from automl.models.origins import TOKENIZER_FILES, Origin, origin_with
from automl.runs.sharing import shared_files
from automl.task.task import Task

_RULES_FILE = "tokenizer.json"
_COPIED = ("preprocessor_config.json", "processor_config.json", "config_sentence_transformers.json")


def companion_files(job: Job, task: Task) -> dict[str, bytes]:
    """The files of the model's tokenizer and processors, by name.

    They are its adapter's or its source's, if any: the job's tokenizer has been set to pad and cut.
    """
    with quiet_transformers() as transformers:
        origins = {name: origin_with(task.model, name) for name in _COPIED}
        found = {name: each.find(name) for name, each in origins.items() if each}
        # Given only a config, the library would make up a tokenizer that knows no word.
        origin = None if job.data.tokenizer else origin_with(task.model, *TOKENIZER_FILES)
        own = _tokenizer_files(transformers, origin) if origin else task.data.preprocessing_files
    return shared_files({name: path.read_bytes() for name, path in found.items() if path} | own)


def _tokenizer_files(transformers: Any, origin: Origin) -> dict[str, bytes]:
    rules = origin.find(_RULES_FILE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        origin.location, revision=origin.revision, trust_remote_code=False
    )
    with TemporaryDirectory(prefix="automl-") as folder:
        tokenizer.save_pretrained(folder)
        if rules:  # Saving rebuilds them, and may drop some that other libraries follow.
            shutil.copyfile(rules, Path(folder, _RULES_FILE))
        saved = (each for each in sorted(Path(folder).rglob("*")) if each.is_file())
        return {each.relative_to(folder).as_posix(): each.read_bytes() for each in saved}


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def tokenizer_in(files: Mapping[str, bytes]) -> Any:
    """The tokenizer that these files hold, or None."""
    if TOKENIZER_FILE not in files:
        return None
    with TemporaryDirectory(prefix="automl-") as folder, quiet_transformers() as transformers:
        write_files(files, Path(folder))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
