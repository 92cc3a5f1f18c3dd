"""Encoder-decoders that generate, as Whisper and T5 do: their cache, and greedy decoding."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from automl.models.huggingface import is_transformers_model

DECODER_IDS = "decoder_input_ids"
_USUAL_LIMIT = 256

Step = Callable[[Tensor], Tensor | None]
"""Takes each sample's next token, and gives the logits of the one after. None if it has no room."""
Steps = Callable[[Mapping[str, Tensor]], Step]
"""Starts on a batch's inputs, of which the decoder's are at most a guess at what will come."""


def generates(model: Any) -> bool:
    """Whether it is a transformers model whose decoder writes from what its encoder has read."""
    is_theirs = is_transformers_model(model)
    return is_theirs and bool(model.config.is_encoder_decoder) and model.can_generate()


def encoder_inputs(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in inputs.items() if not name.startswith("decoder_")}


def most_positions(model: Any) -> int | None:
    """The most tokens that the decoder can read. Relative positions have no limit."""
    config = getattr(model.config, "decoder", None) or model.config
    names = ("max_target_positions", "max_position_embeddings")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def written_lengths(ids: Tensor) -> Tensor:
    """How many of each row's decoder inputs come before the repeated token that pads them."""
    repeats = (ids == ids[:, -1:]).flip(1).cumprod(1).sum(1)
    return (ids.shape[1] - repeats * (repeats > 1)).clamp_min(1)


def decoded(
    model: Any, ids: Tensor, states: Tensor, mask: Tensor | None, cache: Any
) -> tuple[Tensor, Any]:
    """The logits and the cache after these tokens, given the encoder's states."""
    from transformers.modeling_outputs import BaseModelOutput

    takes_cache = "cache" in inspect.signature(model.forward).parameters
    name = "cache" if takes_cache else "past_key_values"
    outputs = model(
        decoder_input_ids=ids,
        encoder_outputs=BaseModelOutput(last_hidden_state=states),
        attention_mask=mask,
        use_cache=True,
        return_dict=True,
        **{name: cache},
    )
    return outputs.logits, outputs[name]


class CachedSteps:
    """A `Step` of the module itself. The encoder runs once, and the decoder keeps its cache."""

    def __init__(self, model: Any, inputs: Mapping[str, Tensor]) -> None:
        self._model, self._mask, self._cache = model, inputs.get("attention_mask"), None
        self._states = model.get_encoder()(**encoder_inputs(inputs))[0]

    def __call__(self, tokens: Tensor) -> Tensor:
        ids = tokens[:, None].to(self._states.device)
        logits, self._cache = decoded(self._model, ids, self._states, self._mask, self._cache)
        return logits[:, -1]


class RereadingSteps:
    """A `Step` of a file with no cache. It runs again only where the guessed tokens are wrong."""

    def __init__(self, logits: Callable[[Any], Tensor], inputs: Mapping[str, Tensor]) -> None:
        self._run, self._inputs = logits, dict(inputs)
        self._ids, self._place = inputs[DECODER_IDS].clone(), 0
        self._logits: Tensor | None = None

    def __call__(self, tokens: Tensor) -> Tensor | None:
        place, self._place, tokens = self._place, self._place + 1, tokens.to(self._ids.device)
        if is_longer := place == self._ids.shape[1]:
            self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        if self._logits is None or is_longer or not torch.equal(self._ids[:, place], tokens):
            self._ids[:, place] = tokens
            inputs = self._inputs | {DECODER_IDS: self._ids}
            if "decoder_attention_mask" in inputs:
                inputs["decoder_attention_mask"] = torch.ones_like(self._ids)
            try:
                self._logits = self._run(inputs)
            except Exception:  # A file of one length refuses others, with no common error.
                if not is_longer:
                    raise
                return None
        return self._logits[:, place]


@dataclass(frozen=True)
class Greedy:
    """Decoding that takes the likeliest token which the model's generation config allows."""

    prompt: tuple[tuple[int, ...], ...]
    """The choices for each token before the text. Whisper chooses its language."""
    stops: tuple[int, ...]
    limit: int
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: Any) -> "Greedy":
        def setting(name: str) -> Any:
            own = getattr(model.generation_config, name, None)
            return getattr(model.config, name, None) if own is None else own

        start = _listed(setting("decoder_start_token_id")) or _listed(setting("bos_token_id"))
        prompt = [start, _listed(setting("forced_bos_token_id"))]
        if languages := setting("lang_to_id"):
            forced, tasks = dict(setting("forced_decoder_ids") or ()), setting("task_to_id")
            chosen = _language_token(setting("language"), languages) or forced.get(1)
            prompt.append(_listed(chosen or list(languages.values())))
            prompt.append(_listed(tasks.get(setting("task")) or forced.get(2, tasks["transcribe"])))
        prompt.append(_listed(setting("no_timestamps_token_id")))
        words = model.get_output_embeddings().weight.shape[0]
        suppressed = (
            tuple(each for each in _listed(setting(name)) if each < words)
            for name in ("suppress_tokens", "begin_suppress_tokens")
        )
        limit = most_positions(model) or _USUAL_LIMIT
        return cls(
            tuple(filter(None, prompt)), _listed(setting("eos_token_id")), limit, *suppressed
        )

    def __call__(self, step: Step, first: Tensor, limit: int | None = None) -> list[list[int]]:
        """Each sample's tokens, from its `first` to its stop. `limit` is on their number."""
        rows, tokens = [[each] for each in first.tolist()], first.cpu()
        ended, stops = torch.zeros(len(rows), dtype=torch.bool), torch.tensor(self.stops)
        for place in range(1, min(limit or self.limit, self.limit)):
            if ended.all() or (logits := step(tokens)) is None:
                break
            tokens = self._chosen(logits, place).cpu().where(~ended, tokens)
            for row in (~ended).nonzero().flatten().tolist():
                rows[row].append(int(tokens[row]))
            ended |= torch.isin(tokens, stops)
        return rows

    def _chosen(self, logits: Tensor, place: int) -> Tensor:
        if place < len(self.prompt):
            choices = torch.tensor(self.prompt[place], device=logits.device)
            return choices[logits[:, choices].argmax(1)]
        barred = self.suppressed + self.suppressed_first * (place == len(self.prompt))
        indices = torch.tensor(barred, dtype=torch.int64, device=logits.device)
        return logits.index_fill(1, indices, -torch.inf).argmax(1)


def _listed(tokens: int | Iterable[int] | None) -> tuple[int, ...]:
    return () if tokens is None else (tokens,) if isinstance(tokens, int) else tuple(tokens)


def _language_token(language: Any, tokens: Mapping[str, int]) -> Sequence[int]:
    """Of the language that a fine-tuned Whisper names: by its name, its code or its token."""
    if not isinstance(language, str):
        return ()
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
    return _listed(tokens.get(f"<|{code}|>"))


def attends_in_decoder(model: nn.Module) -> set[str]:
    """The names of the layers within the decoder's attention, each of which fills the cache."""
    decoder = model.get_decoder()  # type: ignore[operator]
    attention = (each for each in decoder.modules() if "Attention" in type(each).__name__)
    inner = {layer for each in attention for layer in each.modules()}
    return {name for name, each in model.named_modules() if each in inner}
