"""What a model is asked, as plain data: text, images, and labels."""

from credmech.prompts.prompt import Message, Prompt, Prompts, as_prompts, image_identity

__all__ = ["Message", "Prompt", "Prompts", "as_prompts", "image_identity"]
