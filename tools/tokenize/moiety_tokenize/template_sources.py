"""Where a folder keeps its chat templates. Only rendering them needs Jinja, which loads slowly."""

from pathlib import Path

from .errors import InputError
from .folder import Folder


def template_files(home: Path) -> dict[str, Path]:
    files = {"default": home / "chat_template.jinja"}
    files |= {path.stem: path for path in home.glob("additional_chat_templates/*.jinja")}
    return {name: path for name, path in files.items() if path.is_file()}


def has_template(folder: Folder) -> bool:
    return bool(folder.setting("chat_template") or template_files(folder.path.parent))


def sources_in(folder: Folder) -> dict[str, str]:
    """By name. Files count before tokenizer_config.json."""
    home = folder.path.parent
    listed = folder.setting("chat_template") or {}
    try:
        found = {name: path.read_text("utf-8") for name, path in template_files(home).items()}
        if found or isinstance(listed, str):
            return found or {"default": str(listed)}
        if isinstance(listed, dict):
            return listed
        return {entry["name"]: entry["template"] for entry in listed}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read the chat template in {home}: {error!r}") from error
