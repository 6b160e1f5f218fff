"""Attach hooks to the sites of a model."""

from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.hooks.computed import RowHook
from credmech.model.hooks.torch_hooks import Change, Stop, on_call, on_output
from credmech.model.sites.bypass import find_successors, on_bypass
from credmech.model.sites.structure import PROBE_TOKENS, Structure
from credmech.sites import Site


class Anatomy(Structure):
    """A model's structure, with the means to read and change the activation at each site."""

    def attach(self, stack: ExitStack, name: str, change: Change, batch: list[int]) -> None:
        """Pass a site's whole tensor, as a hook function gets it, through `change`.

        `batch[0]` is the batch size at the time of a pass: some modules flatten that axis away.
        """
        site = Site.parse(name)
        self.require(site)
        if site.kind == "vision.projected":
            change = _at_image_tokens(stack, self.core, change)
        if site.in_encoder and site.spec.by_key and self.tower(site).packs_images:
            raise CredmechError(
                f"{site} is not one tensor: this encoder attends within each image or window. "
                "Use cache, attention or an edit."
            )
        self.on_tokens(stack, site, change, batch)

    def on_tokens(self, stack: ExitStack, site: Site, change: Change, batch: list[int]) -> None:
        """Like `attach`, except that `vision.projected` includes the text tokens."""
        self.require(site)
        if not site.in_block:
            embedding = self.hf.get_input_embeddings()
            _on_embeddings(stack, self.decoder, embedding, change, first=site.kind != "embed")
            return
        batch = [1] if site.in_encoder else batch
        self.tower(site).attach(stack, site.spec.name, site.layer, change, batch)
        if self.cross_attends and site.spec.at_block_edge and not site.in_encoder:
            successors = self.probed(
                "successors", lambda: find_successors(self.decoder, self.blocks, self.probe)
            )
            if site.layer in successors:
                on_bypass(stack, self.blocks[site.layer], successors[site.layer], site, change)

    def hook_rows(self, stack: ExitStack, site: Site, row_hook: RowHook, batch: list[int]) -> None:
        """Hook a computed site at the tokens that `row_hook` names, until `stack` closes."""
        self.require(site)
        self.tower(site).hook_rows(stack, site.layer, row_hook, [1] if site.in_encoder else batch)

    def example(self, site: Site) -> Float[Tensor, "position *d"]:
        """A few tokens' activations at a site, in fp32 on the site's device."""

        def capture() -> Tensor:
            activations = []

            def keep(value: Tensor) -> Tensor:
                rows = value.movedim(site.spec.position_axis, 1)[0, :PROBE_TOKENS]
                activations.append(rows.to(torch.float32, copy=True))
                raise Stop

            with ExitStack() as stack:
                self.on_tokens(stack, site, keep, [1])
                (self.probe_vision if site.in_encoder else self.probe)()
            if not activations:
                raise CredmechError(f"The hook at {site} never fired: the model does not run it.")
            return activations[0]

        self.require(site)
        return self.probed(site, capture)


def _on_embeddings(
    stack: ExitStack, decoder: nn.Module, embedding: nn.Module, change: Change, first: bool
) -> None:
    """Pass the decoder's input embeddings through `change`, before other such hooks if `first`.

    A vision-language model embeds the tokens outside the decoder and then writes the image
    features in, so there the embedding module's output is not what the decoder reads.
    """
    decoder_embeds = False

    def before_decoder(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal decoder_embeds
        decoder_embeds = kwargs.get("inputs_embeds") is None
        if decoder_embeds:
            return None
        return args, {**kwargs, "inputs_embeds": change(kwargs["inputs_embeds"])}

    def after_embedding(value: Tensor) -> Tensor:
        nonlocal decoder_embeds
        is_decoder_input, decoder_embeds = decoder_embeds, False
        return change(value) if is_decoder_input else value

    hook = decoder.register_forward_pre_hook(before_decoder, prepend=first, with_kwargs=True)
    stack.enter_context(hook)
    on_output(stack, embedding, after_embedding, first=first)


def _at_image_tokens(stack: ExitStack, core: Any, change: Change) -> Change:
    """Wrap `change` so that it gets only the batch's image tokens, joined into one sequence."""
    ids: list[Any] = [None]

    def note_ids(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        ids[0] = args[0] if args else kwargs.get("input_ids")

    def change_images(value: Tensor) -> Tensor:
        if ids[0] is None or not (is_image := ids[0] == core.config.image_token_id).any():
            return value
        features = value[is_image.to(value.device)][None]
        changed = change(features)
        if changed is features:
            return value
        return value.index_put((is_image.to(value.device),), changed[0])

    on_call(stack, core.base_model, note_ids)
    return change_images
