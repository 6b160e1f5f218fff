"""Check that two models can be compared, and find what they compute alike."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from credmech.engine.engine import Engine
from credmech.engine.jobs import require_model
from credmech.errors import CredmechError
from credmech.model.adapters import adapted_modules
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.prompts import Prompt
from credmech.readouts import Choice, LogitDiff, LogProb, Readout
from credmech.readouts.readings import signed_answers
from credmech.sites import Site

_SAME_INPUTS = "To give both the first one's inputs, use cm.wrap(other.hf, model.processor)."


@dataclass(frozen=True, eq=False)
class Relatives:
    """Two models that read the same tokens. `other` runs the prompts as `model` encodes them."""

    model: Model
    other: Model

    def __post_init__(self) -> None:
        require_model(self.model)
        if not isinstance(self.other, Model):
            raise CredmechError(
                "The second model must come from credmech's load, wrap or without_adapters, and "
                f"not be a {type(self.other).__name__}."
            )
        require_model(self.other)

    def require_same_inputs(self, prompts: Sequence[Prompt], role: str = "prompt") -> None:
        """Raise unless both make the same tokens and pixels of each prompt."""
        ours, theirs = self.model.prompt_encoder, self.other.prompt_encoder
        if ours is theirs:
            return
        for index, prompt in enumerate(prompts):
            first, second = (encoder.outline(prompt, index, role) for encoder in (ours, theirs))
            if first.ids != second.ids:
                start = len(os.path.commonprefix([first.ids, second.ids]))
                raise CredmechError(
                    f"The two models tokenize {first.label} differently, from position {start}: "
                    f"{self.model.spell(first.ids[start : start + 5])} and "
                    f"{self.other.spell(second.ids[start : start + 5])}. {_SAME_INPUTS}"
                )
        if any(prompt.images() for prompt in prompts):
            first_settings, second_settings = map(_image_settings, (self.model, self.other))
            for name in sorted(first_settings | second_settings):
                values = first_settings.get(name), second_settings.get(name)
                self._require_equal(f"the image setting {name}", *values, _SAME_INPUTS)

    def require_same_answers(
        self, readout: Readout, prompt: Encoded, index: int, count: int
    ) -> None:
        """Raise unless both make the same tokens of a prompt's answers."""
        if isinstance(readout, LogitDiff | LogProb | Choice):
            for answer, _ in signed_answers(readout, index, count):
                ours = self.model.prompt_encoder.answer(prompt, answer)
                theirs = self.other.prompt_encoder.answer(prompt, answer)
                self._require_equal(f"the tokens of {answer!r}", ours, theirs)

    def require_same_vocabulary(self) -> None:
        """Raise unless their logits stand for the same tokens. Reserved ones may be renamed."""
        sizes = (model.anatomy.config.vocab_size for model in (self.model, self.other))
        self._require_equal("the size of the vocabulary", *sizes)
        if self.model.tokenizer is not self.other.tokenizer:
            theirs = self.other.tokenizer.get_vocab()
            for token, number in self.model.tokenizer.get_vocab().items():
                if theirs.get(token, number) != number:
                    self._require_equal(f"the id of the token {token!r}", number, theirs[token])

    def require_same_sites(self, sites: Sequence[Site]) -> None:
        """Raise unless both have these sites, at the same depth and with the same heads."""
        model, other = self.model, self.other
        self._require_equal("width", model.d_model, other.d_model)
        for site in sites:
            self._require_equal("depth", model.anatomy.depth(site), other.anatomy.depth(site))
        for site in other.sites(sites):
            if site.spec.by_head:
                self._require_equal(f"heads at {site}", model.n_heads(site), other.n_heads(site))

    def cautious_engine(self, engine: Engine, prompt: Encoded) -> Engine:
        """Of `model`'s engine and one of `other`, the one whose readings are exact on both."""
        theirs, length = self._other_engine, len(prompt.ids)
        self._require_equal(
            "the length at which LongRoPE changes",
            self.model.anatomy.position_limit,
            self.other.anatomy.position_limit,
        )
        return engine if theirs.shares_prefix(prompt, length) else theirs

    def is_shared(self, site: Site) -> bool:
        """Whether a prompt has the same activations at a site in both, as no adapter acts below."""
        if (first := self._first_adapted_layer) is None:
            return False
        return not site.in_block or site.order <= Site("resid_pre", first).order

    @property
    def share_images(self) -> bool:
        """Whether an image has the same features in both."""
        return self._first_adapted_layer is not None

    @cached_property
    def _first_adapted_layer(self) -> int | None:
        """The first decoder block in which two models on one set of weights may differ.

        None if they may differ before any, as with an adapter on embeddings or an image encoder.
        """
        anatomy, other = self.model.anatomy, self.other.anatomy
        is_one_module = anatomy.hf is other.hf and anatomy.parts == other.parts
        if not is_one_module or anatomy.is_bridge or other.is_bridge or self.model.opaque():
            return None
        stages = [*anatomy.blocks, anatomy.head]
        layers = {m: n for n, stage in reversed(list(enumerate(stages))) for m in stage.modules()}
        adapted = adapted_modules(anatomy.core)
        if not all(module in layers for module in adapted):
            return None
        return min((layers[module] for module in adapted), default=anatomy.n_layers)

    @cached_property
    def _other_engine(self) -> Engine:
        with self.other.anatomy.locked():
            return Engine(self.other)

    def _require_equal(self, what: str, ours: object, theirs: object, advice: str = "") -> None:
        if ours != theirs:
            raise CredmechError(
                f"The two models differ in {what}: {ours} in {self.model.name}, and {theirs} in "
                f"{self.other.name}. {advice}".strip()
            )


def _image_settings(model: Model) -> dict[str, Any]:
    return {**model.processor.image_processor.to_dict(), **model.prompt_encoder.image_kwargs}
