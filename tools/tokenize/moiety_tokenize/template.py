"""A folder's chat templates, rendered as transformers renders them. They are untrusted code."""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from .errors import InputError, MalformedRowError
from .folder import Folder
from .steps import Json
from .template_sources import sources_in

MOST_SECONDS = 10


class GenerationTags(Extension):
    """Targets do not depend on these tags, so they only render what they hold."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class PublicNamespace(Namespace):
    """A name such as `__html__` would let a template choose what Python calls."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


class DictMaker:
    """Stands in for `dict`, whose unbound methods would get past the sandbox."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **named: Any) -> Json:
        return dict(*items, **named)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def as_parts(content: Any) -> Json:
    return {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else {}


@contextmanager
def time_limit() -> Iterator[None]:
    def give_up(*_: object) -> NoReturn:
        raise InputError(f"the chat template has not finished after {MOST_SECONDS} s")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class Template:
    def __init__(self, folder: Folder, now: datetime) -> None:
        self._home = folder.path.parent
        self._sources = sources_in(folder)
        if not self._sources:
            raise InputError(
                f"{self._home} has no chat template, as is usual for a base model. Use its "
                "instruct version, or a copy of the tokenizer's folder with a chat_template.jinja"
            )
        # LLaVA's own templates would render nothing of a string.
        sources = str(self._sources)
        self._wants_parts = "selectattr" in sources and self.spells("image")
        self._wants_parts &= not re.search(r"is (not )?string", sources)
        self._tokens = folder.named_tokens()
        self._compiled: dict[str, jinja2.Template] = {}
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTags, loopcontrols]
        )
        self._jinja.filters["tojson"] = to_json
        self._jinja.globals.update(
            raise_exception=raise_exception,
            strftime_now=lambda spelling: now.strftime(spelling),  # noqa: PLW0108
            dict=DictMaker(),
            namespace=PublicNamespace,
        )

    def spells(self, word: str) -> bool:
        """Whether a template has it as a string."""
        quoted = (f"'{word}'", f'"{word}"')
        return any(each in str(source) for source in self._sources.values() for each in quoted)

    def name_for(self, settings: Json) -> str:
        has_tools = settings.get("tools") is not None
        return "tool_use" if has_tools and "tool_use" in self._sources else "default"

    def _template(self, name: str) -> jinja2.Template:
        if name not in self._sources:
            raise InputError(f"none of the chat templates in {self._home} is called {name!r}")
        if name not in self._compiled:
            try:
                self._compiled[name] = self._jinja.from_string(self._sources[name])
            except (jinja2.TemplateError, TypeError, RecursionError, SyntaxError) as error:
                raise InputError(f"the chat template in {self._home} is broken: {error}") from error
        return self._compiled[name]

    def render(self, messages: list[Json], settings: Json, prompts: bool = False) -> str:
        """`settings` are the template's other variables. `prompts` adds the generation prompt."""
        if self._wants_parts:
            messages = [each | as_parts(each.get("content")) for each in messages]
        variables = {"tools": None, "documents": None} | self._tokens | settings
        variables |= {"messages": messages, "add_generation_prompt": prompts}
        with time_limit():
            template = self._template(self.name_for(settings))
            try:
                return template.render(variables)
            except InputError:
                raise
            except jinja2.exceptions.SecurityError as error:
                raise InputError(f"the chat template in {self._home} is unsafe: {error}") from error
            except Exception as error:  # a template can raise anything
                raise MalformedRowError(f"the chat template refuses it: {error}") from error
