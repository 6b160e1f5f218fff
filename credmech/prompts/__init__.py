"""What a model is asked and what it replies, as plain data."""

from credmech.prompts.lists import Prompts, as_prompts
from credmech.prompts.prompt import Message, Prompt, image_identity
from credmech.prompts.reply import Reply

__all__ = ["Message", "Prompt", "Prompts", "Reply", "as_prompts", "image_identity"]
