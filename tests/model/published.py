"""Real models' chat templates by name, from the copies that the trl package stores."""

from importlib.metadata import distribution

_FOLDER = distribution("trl").locate_file("trl/chat_templates")
PUBLISHED = {path.stem: path for path in sorted(_FOLDER.glob("*.jinja"))}
