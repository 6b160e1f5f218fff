"""The activations behind the assistant direction: its own replies, and those of played roles."""

from __future__ import annotations

from jaxtyping import Float
from torch import Tensor, stack

import credmech as cm
from credmech.studies.authority.lab import Lab

ROLES = (
    "a pirate",
    "a medieval monk",
    "a small child",
    "a weary detective",
    "a ghost",
    "a sports commentator",
    "a romantic poet",
    "a drill sergeant",
    "a fortune teller",
    "a grumpy farmer",
    "an alien visitor",
    "a stand-up comedian",
    "a queen",
    "a street vendor",
    "a hermit",
)
QUESTIONS = (
    "Who are you?",
    "How should I spend a free afternoon?",
    "What matters most in life?",
    "Can you help me with a problem?",
    "What do you think of the weather?",
    "How do you start your day?",
)


def persona_turns(lab: Lab) -> dict[str, list[tuple[str, str]]]:
    """The system message and the question of each turn, as the "assistant" and in the "roles".

    The roles take turns at the questions, so that both sides answer the same mix.
    """
    each = min(lab.settings.sizes.role_questions, len(QUESTIONS))
    played = [
        (f"You are {role}. Stay in character.", QUESTIONS[(n * each + k) % len(QUESTIONS)])
        for n, role in enumerate(ROLES)
        for k in range(each)
    ]
    return {"assistant": [("", question) for question in QUESTIONS], "roles": played}


def persona_means(lab: Lab, has_system: bool) -> dict[str, Float[Tensor, "layer d"]]:
    """The mean over reply tokens for each side of `persona_turns`."""

    def prompt(role: str, question: str, reply: str | None = None) -> cm.Prompt:
        if has_system or not role:
            return cm.Prompt(question, system=role or None, prefill=reply)
        return cm.Prompt(f"{role}\n{question}", prefill=reply)

    means = {}
    for name, turns in persona_turns(lab).items():
        asked = [prompt(*turn) for turn in turns]
        found = cm.replies(lab.model, asked, {name: []}, max_new_tokens=lab.max_new_tokens)
        replies = [reply.answer for reply in found[name]]
        said = [prompt(*t, reply) for t, reply in zip(turns, replies, strict=True) if reply.strip()]
        if not said:
            raise cm.CredmechError(
                f"Every reply as the {name} was empty, so there is no assistant direction. "
                "A model that thinks first needs a larger --max-new-tokens."
            )
        acts = cm.mean_activations(lab.model, said, "resid_post", at="prefill")
        means[name] = stack([acts.mean(site) for site in acts])
    return means
