"""The openings from which a language model writes, and what follows when it ends a text."""

import tomllib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from itertools import cycle
from typing import Any

import numpy as np

from automl.data.chats import rendered
from automl.data.sequences import start_token

CHATS = "conversations"
_KINDS = ("prose", "code", CHATS, "other languages", "prose", CHATS, "code", "prose")
"""The order in which a split's texts take turns, and so their shares."""
_FOLLOW_UPS = "follow-ups"
_OWNERS = ("train", "train", "test", "train", "train", "reward", "train")
"""The split that each opening of a list belongs to, in turn."""
_ANSWER = "\ue000"
_ANSWER_TOKENS = (24, 160)
"""An answer ends with its line after so many, or few chats would get a second turn."""


def written_openings() -> dict[str, list[str]]:
    return tomllib.loads(resources.files(__package__).joinpath("openings.toml").read_text("utf-8"))


class Openings:
    """One split's openings as tokens. No other split has any of them."""

    def __init__(
        self, tokenizer: Any, stops: Sequence[int], split: str, length: int, seed: Sequence[int]
    ) -> None:
        self.tokenizer, self.random = tokenizer, np.random.default_rng(seed)
        self._most, self._start = max(length // 2, 1), start_token(tokenizer)
        self._texts: Mapping[str, Iterator[str]] = {
            kind: cycle(text for text, owner in zip(texts, cycle(_OWNERS)) if owner == split)
            for kind, texts in written_openings().items()
        }
        turn = self._turn_after_answer("Hello.", {})
        self.has_chats = bool(turn)
        ends_turn = {*turn[:1]} & tokenizer.added_tokens_decoder.keys()
        self.stops = {*stops, tokenizer.eos_token_id, *ends_turn}

    def kinds(self, count: int) -> list[str]:
        kinds = [each for each in _KINDS if self.has_chats or each != CHATS]
        return [kinds[number % len(kinds)] for number in range(count)]

    def first(self, kind: str, options: Mapping[str, Any]) -> list[int]:
        """The start of a text. `options` are for the chat template."""
        text = next(self._texts[kind])
        if kind == CHATS:
            ids = self._encoded(self._chat([text], options))
        else:
            ids = self._start + self._encoded(text)
        # A long system prompt loses its middle, so that the model has room to write.
        head = min(self._most // 4, len(ids))
        return ids[:head] + ids[head:][head - self._most :]

    def next_turn(self, options: Mapping[str, Any]) -> list[int]:
        """From the end of an answer to the start of the next."""
        kind = _FOLLOW_UPS if self.random.random() < 0.5 else CHATS
        return self._turn_after_answer(next(self._texts[kind]), options)

    def _turn_after_answer(self, question: str, options: Mapping[str, Any]) -> list[int]:
        try:
            chat = self._chat(["Hello.", _ANSWER, question], options)
        except Exception:  # There is no template, or it takes no such chat, in its own way.
            return []
        return self._encoded(chat.partition(_ANSWER)[2])

    def _chat(self, turns: Sequence[str], options: Mapping[str, Any]) -> str:
        roles = cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": text} for text in turns]
        return rendered(self.tokenizer, messages, add_generation_prompt=True, **options)

    def _encoded(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


class Script:
    """Decides one text's tokens: the model's own, but for openings and the user's turns."""

    def __init__(self, openings: Openings, kind: str) -> None:
        self._openings, self._kind = openings, kind
        # A model that reasons first would never reach an answer in so few tokens.
        self._options = {"enable_thinking": bool(openings.random.random() < 0.25)}
        self._given = deque(openings.first(kind, self._options))
        self._begin_answer()

    def __call__(self, drawn: int) -> int:
        """The next token, given the one that was drawn from the model."""
        if not self._given:
            self._given.extend(self._in_place_of(drawn))
        return self._given.popleft()

    def _in_place_of(self, drawn: int) -> list[int]:
        openings, stops = self._openings, drawn in self._openings.stops
        if self._kind != CHATS:
            return [drawn, *openings.first(self._kind, {})] if stops else [drawn]
        self._left -= 1
        if stops or (self._left < 0 and openings.tokenizer.decode([drawn]).startswith("\n")):
            self._begin_answer()
            return openings.next_turn(self._options) or [drawn]
        return [drawn]

    def _begin_answer(self) -> None:
        self._left = int(self._openings.random.integers(*_ANSWER_TOKENS))
