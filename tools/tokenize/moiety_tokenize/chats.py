"""Conversations and preference pairs, as rows of ids."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .encoder import Encoder
from .errors import InputError, MalformedRowError
from .media import PLACEHOLDER, PLACEHOLDERS, check_counts, checked_string, files_in, split_at_first
from .messages import (
    KNOWN_ROLES,
    NAMED_FILES,
    conversation_in,
    holds_messages,
    messages_of,
    settings_in,
    with_system,
)
from .pieces import CONTEXT_CHARACTERS
from .steps import Json
from .turns import Endings, Turns, endings_of, shared_start

if TYPE_CHECKING:
    from .template import Template

NO_TARGET = -100
CONTEXT_TOKENS = 4  # enough for the bytes of a character
# Placeholders stand among the ids as these.
MARKS = {-1 - index: text for index, text in enumerate(PLACEHOLDERS.values())}
SIDES = ("chosen", "rejected")
# An added token's place in a text and among its ids. What follows is tokenized as by itself.
Anchor = tuple[int, int]
IdsOf = Callable[[str], list[int]]


class Chats:
    def __init__(self, encoder: Encoder, now: datetime) -> None:
        self._encoder, self._now = encoder, now
        self._endings: dict[str, Endings] = {}
        self._added = {token["id"]: text for text, token in encoder.folder.added.items()}

    @cached_property
    def _template(self) -> "Template":
        from .template import Template  # other rows need not wait for Jinja to load

        return Template(self._encoder.folder, self._now)

    @cached_property
    def _usual_turns(self) -> Turns:
        return self._new_turns({})

    def turns(self, settings: Json) -> Turns:
        return self._new_turns(settings) if settings else self._usual_turns

    def _new_turns(self, settings: Json) -> Turns:
        name = self._template.name_for(settings)
        if name not in self._endings:
            self._endings[name] = endings_of(self._template, self._encoder.folder, settings)
        return Turns(self._template, settings, self._endings[name])

    def stop_token(self, settings: Json) -> int | None:
        return self._encoder.folder.ids.get(self.turns(settings).endings.stop)

    def _check_text(self, messages: list[Json], text: str) -> None:
        checked_string(text, "messages")
        folder = self._encoder.folder
        if folder.setting("sanitize_control_tokens"):
            said = str(messages)
            if any(folder.is_special(token) and token in said for token in folder.added):
                raise MalformedRowError("it spells a special token, which this tokenizer escapes")

    def _marked_ids(self, text: str) -> list[int]:
        return self._ids_of_parts(*PLACEHOLDER.split(text))

    def _ids_of_parts(self, first: str, *rest: str) -> list[int]:
        ids = self._encoder.ids(first)
        for placeholder, piece in zip(rest[::2], rest[1::2], strict=True):
            ids += [mark for mark in MARKS if MARKS[mark] == placeholder]
            ids += self._encoder.continuation(piece, "")
        return ids

    def _cut(self, own: list[int], ids: list[int]) -> tuple[int, int]:
        """How many of a text's `ids` end within its head, whose ids are `own`, and begin there."""
        shared = size = shared_start(own, ids)
        if shared == len(own):
            return size, size
        # What follows the head may split its last characters in another way.
        after = [each for each in ids[max(shared - CONTEXT_TOKENS, 0) : shared] if each >= 0]

        def decode(some: list[int]) -> str:
            return self._encoder.decode([each for each in some if each >= 0], after)

        rest = decode(own[shared:])
        while size < len(ids) and decode(ids[shared:size]) != rest:
            if not rest.startswith(decode(ids[shared : size + 1])):
                return size, size + 1
            size += 1
        return size, size

    def _place(
        self, text: str, ids: list[int], span: range, anchor: Anchor, ids_of: IdsOf
    ) -> tuple[range, Anchor]:
        """A span's ids, with any that reach across an edge; and the next anchor."""
        character, token = anchor
        whole = ids[:token] + ids_of(text[character : span.stop])
        is_prefix = whole == ids[: len(whole)]
        if token > 0 and not is_prefix:
            return self._place(text, ids, span, (0, 0), ids_of)
        head = ids[:token] + ids_of(text[character : span.start])
        last = self._added.get(whole[-1], "") if whole and is_prefix else ""
        if last and text.endswith(last, 0, span.stop):
            anchor = (span.stop - len(last), len(whole) - 1)
        return range(self._cut(head, ids)[0], self._cut(whole, ids)[1]), anchor

    def _targets(
        self, messages: list[Json], first: int, row: Json, left_out: set[str]
    ) -> tuple[list[int], list[range]]:
        """The ids, and the places of the assistant's turns from message `first` on."""
        for role in (message["role"] for message in messages):
            if role not in KNOWN_ROLES and not self._template.spells(role):
                raise MalformedRowError(
                    f"a message has the role {role!r}, not 'user' or 'assistant'"
                )
        if not any(message["role"] == "assistant" for message in messages[first:]):
            raise MalformedRowError("it has no message from the 'assistant'")
        turns = self.turns(settings_in(row))
        text = turns.render(messages)
        self._check_text(messages, text)
        ids_of = self._marked_ids if any(map(row.get, PLACEHOLDERS)) else self._encoder.ids
        ids = ids_of(text)
        places = []
        anchor = (0, 0)
        for index, (start, end) in turns.spans(messages, text).items():
            message = messages[index]
            if index < first or message.get("weight") == 0:
                continue
            place, anchor = self._place(text, ids, range(start, end), anchor, ids_of)
            places.append(place)
            if message.get("tool_calls") and not turns.endings.renders_calls:
                left_out.add("tool_calls, which the chat template leaves out")
            if str(message.get("reasoning_content", "")).strip() not in text:
                left_out.add("reasoning, where the chat template leaves it out")
        if not places:
            raise MalformedRowError("all its answers have the weight 0")
        return ids, places

    def prompt(self, history: list[Json], settings: Json, attached: list[str]) -> list[int | str]:
        """The assistant's entries are the model's own text. `attached` has each file's placeholder.

        Those that the conversation's opening lacks go before its question, as in LLaVA.
        """
        turns = self.turns(settings)
        messages = [
            turns.message_from(entry["content"]) if entry["role"] == "assistant" else entry
            for entry in messages_of(history, "user")
        ]
        missing = Counter(attached)
        for message in messages:
            missing -= Counter(PLACEHOLDER.findall(message["content"]))
            if message["role"] == "user":
                message["content"] = "\n".join([*missing.elements(), message["content"]])
                break
        parts = split_at_first(turns.render(messages, prompts=True), attached)
        if len(parts[1::2]) < len(attached):
            raise InputError("the chat template leaves out the placeholder of an image or a clip")
        return [MARKS.get(each, each) for each in self._ids_of_parts(*parts)]

    def conversation(self, row: Json, left_out: set[str]) -> Json:
        """`left_out` gains what the template does not render."""
        messages, answer = conversation_in(row), []
        if not messages and "completion" in row:
            answer = messages_of(row["completion"], "assistant")
            messages = messages_of(row.get("prompt", []), "user") + answer
        messages = with_system(messages, row)
        first = len(messages) - len(answer) if answer else 0
        named = [file for message in messages for file in message.pop(NAMED_FILES, [])]
        for key in PLACEHOLDERS:
            row[key] = row.get(key) or [name for kind, name in named if kind == key]
        ids, places = self._targets(messages, first, row, left_out)
        labels = [NO_TARGET] * len(ids)
        for place in places:
            labels[place.start : place.stop] = ids[place.start : place.stop]
        media = {key: files_in(row, key) for key in PLACEHOLDERS if row[key]}
        if not media:
            return {"input_ids": ids, "labels": labels}
        tokens = [MARKS.get(each, each) for each in ids]
        check_counts(row, tokens)
        labels = [NO_TARGET if each in MARKS else each for each in labels]
        return {"input_ids": tokens, "labels": labels, **media}

    def pair(self, row: Json, left_out: set[str]) -> Json:
        values = [row.get(key) for key in ("prompt", *SIDES)]
        if any(map(holds_messages, values)) or ("prompt" not in row and conversation_in(row)):
            return self._pair_of_messages(row, left_out)
        if all(isinstance(value, str) for value in values):
            return self._pair_of_texts(row)
        if all(is_list_of_ids(value) for value in values):
            return {key: row[key] for key in ("prompt", *SIDES)}
        raise MalformedRowError(
            "its 'prompt', 'chosen' and 'rejected' must be all text, all ids, or messages"
        )

    def _pair_of_texts(self, row: Json) -> Json:
        encoder, prompt = self._encoder, checked_string(row["prompt"], "prompt")
        ids = {"prompt": encoder.prompt(prompt) or encoder.ending}
        for side in SIDES:
            text = encoder.trimmed(checked_string(row[side], side))
            answer = encoder.continuation(text, prompt[-CONTEXT_CHARACTERS:])
            ids[side] = answer + encoder.missing_end(answer)
        return ids

    def _pair_of_messages(self, row: Json, left_out: set[str]) -> Json:
        sides = [messages_of(row[side], "assistant") for side in SIDES]
        # Often each side is the whole conversation, and `prompt` only repeats its question.
        if not all(side and side[0]["role"] != "assistant" for side in sides):
            prompt = messages_of(row["prompt"], "user") if "prompt" in row else conversation_in(row)
            sides = [prompt + side for side in sides]
        sides = [with_system(side, row) for side in sides]
        if any(NAMED_FILES in message for side in sides for message in side):
            raise MalformedRowError("it has media, which preference pairs cannot have")
        first = shared_start(sides[0][:-1], sides[1][:-1])
        if first == 0 or any(each["role"] != "assistant" for s in sides for each in s[first:]):
            raise MalformedRowError("its two sides must be the assistant's answers to one prompt")
        found = [self._targets(side, first, row, left_out) for side in sides]
        size = min(shared_start(found[0][0], found[1][0]), *(at[0].start for _, at in found))
        answers = [ids[size : at[-1].stop] for ids, at in found]
        return {"prompt": found[0][0][:size], **dict(zip(SIDES, answers, strict=True))}


def is_list_of_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
