"""The ways in which a row spells a conversation, all turned into `messages`."""

import json
from collections.abc import Collection
from typing import Any

from .errors import MalformedRowError
from .json_rows import without_nulls
from .media import PLACEHOLDERS
from .steps import Json

MEDIA_PARTS = {"image": "images", "image_url": "images", "audio": "audio"}
NAMED_FILES = "files of parts"  # in a message: each one's key in a row, and its name
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
KNOWN_ROLES = {*ROLES.values(), "developer", "function", "ipython", "observation", "environment"}
SHAREGPT_ROLES = ROLES | {"observation": "tool", "function_response": "tool"}
ALPACA_KEYS = {"instruction", "input", "output", "history"}
CONTEXT_KEYS = {"system", "tools", "documents", "chat_template_kwargs"}
PAIR_KEYS = {"chosen", "rejected"}
CONVERSATION_KEYS = {"messages", "conversations", "completion", *ALPACA_KEYS, *CONTEXT_KEYS}


def names_conversation(keys: Collection[str]) -> bool:
    return "messages" in keys or "conversations" in keys or {"instruction", "output"} <= {*keys}


def holds_messages(value: Any) -> bool:
    return isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(each, dict) for each in value)
    )


def unquoted(value: Any, key: str) -> Any:
    """Tables hold JSON of no fixed shape as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise MalformedRowError(f"its {key!r} is a string that is not JSON") from error


def join_parts(message: Json) -> None:
    """Each image or clip becomes a placeholder on a line of its own, as in LLaVA."""
    parts, message["content"] = message["content"], ""
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and (key := MEDIA_PARTS.get(kind)):
            message["content"] += PLACEHOLDERS[key] + "\n"
            if name := next((part[each] for each in (kind, "path", "url") if part.get(each)), None):
                name = name.get("url", name) if isinstance(name, dict) else name
                message.setdefault(NAMED_FILES, []).append((key, name))
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            message["content"] += part["text"]
        else:
            raise MalformedRowError("a message has a part that is not text, an image or audio")


def from_sharegpt(turn: Json) -> Json:
    speaker, value = turn.pop("from"), turn.pop("value", None)
    if speaker == "function_call":
        calls = unquoted(value, "function_call")
        calls = calls if isinstance(calls, list) else [calls]
        listed = [{"type": "function", "function": call} for call in calls]
        return turn | {"role": "assistant", "content": "", "tool_calls": listed}
    role = SHAREGPT_ROLES.get(str(speaker).strip().lower())
    # A template may drop an unknown speaker without a word.
    if role is None:
        raise MalformedRowError(f"a turn is from {speaker!r}, and not from 'human' or 'gpt'")
    return without_nulls(turn | {"role": role, "content": value})


def message_of(entry: Any) -> Json:
    if not isinstance(entry, dict):
        raise MalformedRowError("a message is not a JSON object")
    message = without_nulls(entry)
    if "from" in message and "role" not in message:
        message = from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise MalformedRowError("a message has no 'role'")
    # Otherwise the turns of an "Assistant" would be rendered, but not learned.
    message["role"] = ROLES.get(message["role"].strip().lower(), message["role"])
    if isinstance(message.get("content"), list) and message["role"] != "tool":
        join_parts(message)
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if reasoning is not None:  # templates differ in the name that they read
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    if message.get("tool_calls"):  # OpenAI's content is null there, but templates expect text
        message.setdefault("content", "")
    is_text = isinstance(message.get("content"), str)
    if not is_text and message["role"] != "tool" and not message.get("tool_calls"):
        raise MalformedRowError(f"the 'content' of a {message['role']!r} message is not text")
    return message


def messages_of(value: Any, role: str) -> list[Json]:
    """A string is one message, of that role."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [message_of(entry) for entry in (value if isinstance(value, list) else [value])]


def from_alpaca(row: Json) -> list[Json]:
    parts = [row["instruction"], row.get("input", "")]
    history = row.get("history") or []
    if not all(isinstance(part, str) for part in parts):
        raise MalformedRowError("its 'instruction' or 'input' is not a string")
    if not isinstance(history, list) or any(
        not isinstance(turns, list) or len(turns) != 2 for turns in history
    ):
        raise MalformedRowError("its 'history' is not a list of questions with their answers")
    messages = []
    for question, answer in history:
        messages += messages_of(question, "user") + messages_of(answer, "assistant")
    messages += messages_of("\n\n".join(filter(None, parts)), "user")
    return messages + (messages_of(row["output"], "assistant") if "output" in row else [])


def conversation_in(row: Json) -> list[Json]:
    """Empty if the row has none."""
    for key in ("messages", "conversations"):
        if key in row:
            return messages_of(unquoted(row[key], key), "user")
    return from_alpaca(row) if "instruction" in row else []


def with_system(messages: list[Json], row: Json) -> list[Json]:
    if not row.get("system") or (messages and messages[0]["role"] == "system"):
        return messages
    return messages_of(row["system"], "system") + messages


def settings_in(row: Json) -> Json:
    """The template's variables, besides the messages."""
    settings = unquoted(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(settings, dict):
        raise MalformedRowError("its 'chat_template_kwargs' is not a JSON object")
    listed = [key for key in ("tools", "documents") if row.get(key, "") != ""]
    return without_nulls(settings) | {key: unquoted(row[key], key) for key in listed}
