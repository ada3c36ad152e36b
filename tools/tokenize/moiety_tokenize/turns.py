"""Finds the assistant's turns in a rendered conversation.

A template may render a turn in one way when it is the last and in another later, so a shorter
conversation need not be a prefix of the whole. Each turn is therefore found by changing its end and
seeing where the text changes.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from .errors import MalformedRowError
from .folder import Folder
from .messages import message_of
from .steps import Json

if TYPE_CHECKING:
    from .template import Template

# Characters that no text has.
MARK, OTHER_MARK = "\U0010fffd", "\U0010fffc"
FEWEST_ANSWERS_AT_ONCE = 2  # for one, the other way takes fewer renderings
UNFINISHED_WORD = re.compile(r"[^\s>\]]+\Z")
QUESTION = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": MARK}
CALL_ID = "a" * 9  # Mistral's templates insist on this length
CALL = {"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"a": MARK}}}
PROBES: tuple[list[Json], ...] = (
    [QUESTION, ANSWER],
    [QUESTION, ANSWER, {"role": "user", "content": OTHER_MARK}],
    [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": OTHER_MARK, "name": "f", "tool_call_id": CALL_ID},
    ],
)


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    sizes = range(1, min(len(one), len(other)) + 1)
    if one[: len(sizes)] == other[: len(sizes)]:
        return len(sizes)
    return bisect_left(sizes, True, key=lambda size: one[:size] != other[:size])


def marked_call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return call | {"function": marked_call(call["function"])}
    arguments = call.get("arguments") or {}
    marked = arguments | {MARK: MARK} if isinstance(arguments, dict) else f"{arguments}{MARK}"
    return call | {"arguments": marked}


def marked_forms(message: Json) -> list[Json]:
    """Beside a tool call, new content may be an error, so that is tried last."""
    with_content = message | {"content": f"{message.get('content', '')}{MARK}"}
    if not isinstance(message.get("tool_calls"), list):
        return [with_content]
    calls = {"tool_calls": [marked_call(call) for call in message["tool_calls"]]}
    return [(with_content if message.get("content") else message) | calls, with_content]


@dataclass(frozen=True)
class Endings:
    """How a template closes the assistant's turns."""

    tokens: re.Pattern[str] | None  # None if it has plain text between turns
    closing: str  # what follows the last answer
    stop: str  # the token in that which ends the turn; empty if there is none
    renders_calls: bool


def endings_of(template: "Template", folder: Folder, settings: Json) -> Endings:
    known = folder.declared_end_tokens()
    tails, found = [], []
    for probe in PROBES:
        tail = None
        with suppress(MalformedRowError):
            _, mark, rest = template.render(probe, settings).rpartition(MARK)
            tail = rest.partition(OTHER_MARK)[0] if mark else None
        tails.append(tail)
        # A token that is known to end a text comes first, and then one that is special.
        present = [
            (text not in known, not folder.is_special(text), (tail or "").index(text), text)
            for text in {*known, *folder.added}
            if text.strip() and text in (tail or "")
        ]
        found.append(min(present)[-1] if present else "")
        known |= {*filter(None, found)}
    has_tokens = found[1] or (tails[1] is None and found[0])
    pattern = re.compile("|".join(map(re.escape, sorted(known)))) if has_tokens else None
    return Endings(pattern, tails[0] or "", found[0] or found[1], tails[2] is not None)


@dataclass(frozen=True)
class Turns:
    """A template with one row's settings."""

    template: "Template"
    settings: Json
    endings: Endings

    def render(self, messages: list[Json], prompts: bool = False) -> str:
        return self.template.render(messages, self.settings, prompts)

    def spans(self, messages: list[Json], text: str) -> dict[int, tuple[int, int]]:
        """The characters of `text` that each of the assistant's messages, by index, makes up."""
        spans: dict[int, tuple[int, int]] = {}
        previous, done = None, 0
        plain = self._plain_contents(messages, text)
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if index in plain and plain[index][0] >= done:
                start, end = plain[index][0], self._closed(text, plain[index][1])
            else:
                end = self._end(messages, index, text, prompts=False)
                start = done + self._start(messages[:index], previous, text[:done], text[done:end])
            if start >= end:
                raise MalformedRowError(f"the chat template renders nothing of message {index + 1}")
            spans[index] = (start, end)
            previous, done = index, end
        return spans

    def _plain_contents(self, messages: list[Json], text: str) -> dict[int, tuple[int, int]]:
        """Where those answers lie that follow a question and the generation prompt as they are.

        One rendering finds them all, so the time for a conversation is not quadratic.
        """
        answers = [
            index
            for index, (before, message) in enumerate(pairwise(messages), 1)
            if (before["role"], message["role"]) == ("user", "assistant")
            and isinstance(message.get("content"), str)
            and "tool_calls" not in message
        ]
        if len(answers) < FEWEST_ANSWERS_AT_ONCE:
            return {}
        marked = [*messages]
        for index in answers:
            marked[index] = marked_forms(messages[index])[0]
        try:
            header, parts = self.generation_prompt, self.render(marked).split(MARK)
        except MalformedRowError:
            return {}
        if not header.strip() or len(parts) != len(answers) + 1 or "".join(parts) != text:
            return {}
        return {
            index: (end - len(messages[index]["content"]), end)
            for index, end in zip(answers, accumulate(map(len, parts)), strict=False)
            if text.endswith(header + messages[index]["content"], 0, end)
        }

    def _closed(self, text: str, place: int) -> int:
        """The end of the turn whose message ends at `place`."""
        if self.endings.tokens is None:
            return place + shared_start(text[place:], self.endings.closing)
        token = self.endings.tokens.search(text, place)
        return token.end() if token else len(text)

    def _end(self, messages: list[Json], index: int, text: str, prompts: bool) -> int:
        for form in marked_forms(messages[index]):
            changed = self.render([*messages[:index], form, *messages[index + 1 :]], prompts)
            if changed != text:
                return self._closed(text, len(text) - shared_start(text[::-1], changed[::-1]))
        raise MalformedRowError(f"the chat template leaves out message {index + 1}")

    def _start(self, before: list[Json], previous: int | None, done: str, rest: str) -> int:
        """Where in `rest`, which follows the previous turn, the generation prompt ends."""
        try:
            prompt = self.render(before, prompts=True)
            if before and (done + rest).startswith(prompt):
                return len(prompt) - len(done)
            unprompted = self.render(before)
        except MalformedRowError:
            before = []
        if not before:  # few templates render a conversation that has no question
            header = self.generation_prompt
            size = bisect_left(range(len(header)), True, key=lambda n: header[: n + 1] not in rest)
            return rest.index(header[:size]) + size
        begin = 0 if previous is None else self._end(before, previous, prompt, prompts=True)
        middle = max(begin, shared_start(prompt, unprompted))
        question, header = prompt[begin:middle], prompt[middle:]
        # Some templates put the system prompt before the last question only.
        cut = bisect_left(range(len(question)), True, key=lambda n: question[n:] in rest)
        place = rest.index(question[cut:]) + len(question) - cut
        # Others end their generation prompt in a <think> that earlier turns lack.
        shared = header[: shared_start(rest[place:], header)]
        return place + len(shared if shared == header else UNFINISHED_WORD.sub("", shared))

    @cached_property
    def generation_prompt(self) -> str:
        prompt = self.render([QUESTION], prompts=True)
        return prompt[shared_start(prompt, self.render([QUESTION])) :]

    def _opening(self, answer: Json) -> list[str]:
        """What stands before each of the answer's marks, from the generation prompt on."""
        text = self.render([QUESTION, message_of(answer)])
        text = text[shared_start(text, self.render([QUESTION], prompts=True)) :]
        return [part.strip() for part in text.split(MARK)[:-1]]

    def message_from(self, answer: str) -> Json:
        """The message that a model means by this text, with any reasoning apart."""
        reasoned, plain = self._opening(ANSWER | {"reasoning": MARK}), self._opening(ANSWER)
        if len(reasoned) == 2 and reasoned[1]:
            opening, separator = reasoned
            reasoning, found, content = answer.partition(separator)
            if found or (opening and answer.lstrip().startswith(opening)):
                reasoning = reasoning.strip().removeprefix(opening).strip()
                return message_of(ANSWER | {"reasoning": reasoning, "content": content.lstrip()})
        return ANSWER | {"content": answer.removeprefix(plain[0]) if plain else answer}
