"""Loads a model folder as a trainable module."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn

from automl.config.inputs import IN_MEMORY, ModelSettings, split_callable
from automl.errors import InputError
from automl.export.weights_file import restore_weights, stored_dtypes
from automl.models.cloning import clone_model
from automl.models.folding import computing_tensors, fold_weights, with_dense_tensors
from automl.models.huggingface import build_from_config, make_compressible
from automl.models.loading import build_architecture, is_library_source, load_model, unwrap
from automl.models.pooling import with_pooling
from automl.models.precision import in_own_dtypes
from automl.runs.model_card import CARD_FILE, SOURCE_FILE, WEIGHTS_FILE, ModelCard
from automl.runs.result import MODEL_FOLDER
from automl.runs.sharing import shared_card


def find_model_folder(folder: Path) -> Path:
    """The folder itself, or the model folder of the run that it holds."""
    for candidate in (folder, folder / MODEL_FOLDER):
        if (candidate / CARD_FILE).is_file():
            return candidate
    raise InputError(f"{folder} has no {CARD_FILE}. Give a finished run or its model folder.")


def read_card(folder: Path) -> ModelCard:
    """The folder's card; while it is in its run, with the paths and arguments kept there."""
    path = find_model_folder(folder).absolute() / CARD_FILE
    card, private = ModelCard.parse(path.read_bytes(), str(path)), path.parent.parent / SOURCE_FILE
    if path.parent.name != MODEL_FOLDER or not private.is_file():
        return card
    whole = ModelCard.parse(private.read_bytes(), str(private))
    return whole if shared_card(whole).dump() == card.dump() else card


def load_model_folder(folder: Path, original: nn.Module | None, trust_code: bool) -> nn.Module:
    """The compressed model, built on a copy of `original` or else on what the card describes.

    A card that names the user's code is followed only with `trust_code`.
    """
    card, path = read_card(folder), find_model_folder(folder) / WEIGHTS_FILE
    if original is None:
        model = _rebuild(card, path.parent, trust_code)
    else:
        model = clone_model(unwrap(original))
    model = with_pooling(in_own_dtypes(make_compressible(model)), card.pooling)
    try:
        _fold_as_stored(with_dense_tensors(model), path)
        content = path.read_bytes()
        if dtypes := stored_dtypes(content):
            in_own_dtypes(model, dtypes)
        restore_weights(model, content)
        if dtypes:  # A module that an undone edit gave back may have another type.
            in_own_dtypes(model, dtypes)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy the folder again.") from error
    return model.eval()


def _fold_as_stored(model: nn.Module, path: Path) -> None:
    """A file has either a weight, or under `model.fold: false` the tensors that compute it."""
    with safe_open(path, "pt") as file:
        if set(computing_tensors(model)).isdisjoint(file.keys()):
            fold_weights(model)


def _rebuild(card: ModelCard, folder: Path, trust_code: bool) -> nn.Module:
    if card.transformers is not None:
        return build_from_config(card.transformers)
    if is_library_source(card.source):
        return build_architecture(card.source, card.args)
    if card.source == IN_MEMORY:
        raise InputError(
            "This model was passed from Python. Pass a fresh original as `model` "
            "(in a job: model.original, a file.py:callable)."
        )
    if not trust_code:
        raise InputError(
            f"Rebuilding this model would run {card.source}. Pass a fresh original as `model`, "
            "or allow it with trust_code=True (in a job: model.original, or "
            "model.args.trust_code)."
        )
    if card.withheld:
        raise InputError(
            f"A model folder does not keep model.args.{card.withheld[0]}, which may be private. "
            "Load it from its run, or pass a fresh original as `model` (in a job: model.original)."
        )
    return load_model(ModelSettings(source=_located(card.source, folder), args=card.args))


def _located(source: str, folder: Path) -> str:
    """The source with its file's path, of which a card has only the name."""
    file, name = split_callable(source) or ("", "")
    if not file.endswith(".py") or Path(file).is_absolute():
        return source
    if path := next(filter(Path.is_file, (folder / file, Path.cwd() / file)), None):
        return f"{path}:{name}"
    raise InputError(
        f"Rebuilding this model needs {file}. Put that in {folder} or the working folder, or "
        "pass a fresh original as `model` (in a job: model.original)."
    )
