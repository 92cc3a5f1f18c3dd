"""Conversations in JSON Lines files, and the text that a chat template makes of them."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from automl.errors import InputError
from automl.models.user_code import blamed_on_input

_FORM = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "model")
_TODAY = date(2025, 1, 1)
"""Some templates write the date, and a run that resumes tomorrow needs the same samples."""


def chat_fields(names: Sequence[str]) -> list[str] | None:
    """Those of a file's fields that hold a conversation: messages, or prompt and completion."""
    written = {name.strip().casefold(): name for name in names}
    for fields in (("messages",), ("prompt", "completion")):
        if all(field in written for field in fields):
            return [written[field] for field in fields]
    return None


def chat_text(tokenizer: Any, row: Mapping[str, Any], fields: Sequence[str], where: str) -> str:
    """The row's conversation as the model is to read it, special tokens included."""
    messages: list[Any] = []
    for field, role in zip(fields, ("user", "assistant"), strict=False):
        if len(fields) == 2 and isinstance(row[field], str):
            messages.append({"role": role, "content": row[field]})
        elif isinstance(row[field], list):
            messages += row[field]
        else:
            also = "text or " if len(fields) == 2 else ""
            raise InputError(f"{where}: {field} must be {also}a list such as {_FORM}.")
    messages = [_checked(each, f"{where}, message {n}") for n, each in enumerate(messages, 1)]
    if not messages:
        return ""
    if not tokenizer.chat_template:
        plain = f", or read plain text with data.columns=[{', '.join(fields)}]"
        raise InputError(
            f"{where} holds a conversation, and the tokenizer of {tokenizer.name_or_path} has no "
            "chat template. Use the model's instruct version, or set data.tokenizer to one that "
            f"has a template{plain if isinstance(row[fields[0]], str) else ''}."
        )
    with blamed_on_input(f"{where}: the chat template", "Correct the conversation or remove it."):
        return rendered(tokenizer, messages, tools=row.get("tools"))


def rendered(tokenizer: Any, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
    """What the chat template makes of the messages, which is the same on any day."""
    fixed = {"tokenize": False, "strftime_now": _TODAY.strftime}
    return str(tokenizer.apply_chat_template(messages, **fixed, **options))


def _checked(message: Any, where: str) -> dict[str, Any]:
    """Templates skip a role that they do not know, and print any content as if it were text."""
    if not isinstance(message, dict) or "role" not in message:
        raise InputError(f"{where} has no role. Write the messages as {_FORM}.")
    if (role := str(message["role"]).strip().lower()) not in _ROLES:
        raise InputError(f"{where} has the role {role[:60]!r}. Use one of {', '.join(_ROLES[:4])}.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{where} has no text as its content. Write the messages as {_FORM}.")
    return message | {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
