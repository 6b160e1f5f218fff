"""The model that every primitive takes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from credmech.activation_cache import Activations
from credmech.arguments import Indices, as_flag, as_layers, as_list, as_whole
from credmech.errors import CredmechError
from credmech.model import hook_functions as hooks
from credmech.model import identity
from credmech.model.admission import require_token_loss, require_usable
from credmech.model.gradients import require_gradients
from credmech.model.head import read_in_fp32
from credmech.model.hook_functions import Hooks, NamesFilter
from credmech.model.hooks.torch_hooks import evaluating
from credmech.model.inputs import batch
from credmech.model.inputs.memory import BoundedCache, RememberScope
from credmech.model.inputs.padding import require_equal_images, require_inert_padding
from credmech.model.sites.anatomy import Anatomy
from credmech.model.survey import details_of, find_opaque
from credmech.model.text import spelling
from credmech.model.text.encoding import PromptEncoder
from credmech.positions import At
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.sites import Site
from credmech.special_tokens import token_info
from credmech.store.origin import Origin

Inputs = Prompts | Int[Tensor, "*batch position"]
ReturnType = Literal["logits", "loss", "both"] | None


class Model:
    """A transformers model with its processor. Get one from `load` or `wrap`.

    Attributes:
        hf: The transformers model itself, unmodified, with its `config` and weights.
        name: The hub id or folder that it was loaded from.
        d_model: The width of the decoder's residual stream.
        sees_images: Whether prompts may hold images.
    """

    def __init__(
        self, anatomy: Anatomy, encoder: PromptEncoder, name: str, revision: str | None = None
    ) -> None:
        self.anatomy = anatomy
        self.prompt_encoder = encoder
        self.name = name
        self.revision = revision
        self.hf = anatomy.hf
        self.d_model: int = anatomy.config.hidden_size
        self.sees_images = encoder.sees_images
        self.filler_id: int = self.tokenizer("a", add_special_tokens=False)["input_ids"][-1]
        self.scope = RememberScope()
        if anatomy.shards:
            identity.sketch(anatomy)  # For later, when a process may ask for its origin alone.

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.n_layers} layers, {self.dtype}, {self.device})"

    @property
    def tokenizer(self) -> Any:
        """Its tokenizer. To use another, `wrap` the model again."""
        return self.prompt_encoder.tokenizer

    @property
    def processor(self) -> Any:
        """A vision-language model's processor; for a text-only one, the tokenizer."""
        return self.prompt_encoder.processor

    @property
    def n_layers(self) -> int:
        """How many blocks the decoder has."""
        return self.anatomy.n_layers

    @property
    def n_vision_layers(self) -> int:
        """How many blocks the image encoder has: 0 in a text-only model."""
        return len(self.anatomy.vision_blocks)

    @property
    def has_chat_template(self) -> bool:
        """Whether prompts may be chat turns, and not only raw text."""
        return self.prompt_encoder.template.jinja is not None

    @property
    def thinks(self) -> bool | None:
        """Whether replies were asked to think first; None if the template has no thoughts."""
        return self.prompt_encoder.template.thinks

    @property
    def device(self) -> torch.device:
        """The device of the input embedding."""
        return self.anatomy.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the activations."""
        return self.hf.dtype

    @property
    def in_low_precision(self) -> bool:
        """Whether it computes in less than fp32: in 16 bits, under autocast, or in TF32."""
        return self.anatomy.precision.is_low

    @property
    def origin(self) -> Origin:
        """The identity of this model that directions, stores and SAEs made from it record."""
        with self.anatomy.model_lock.lock:
            return Origin(self.name, identity.sketch(self.anatomy))

    def describe(self) -> dict[str, Any]:
        """The model's weights, config, adapters and processor, as plain data for a manifest."""
        weights = identity.weights_digest(self.hf)
        return {
            "name": self.name,
            "revision": self.revision,
            "weights": weights,
            **identity.settings(self.anatomy, self.prompt_encoder),
        }

    def details(self) -> str:
        """A digest of its modules' classes, settings and buffers, which `describe` leaves out."""
        with self.anatomy.locked():
            return details_of(self.anatomy)

    def opaque(self) -> list[str]:
        """Your own hooks, wrappers and module classes on the model, which turn shortcuts off."""
        with self.anatomy.locked():
            return find_opaque(self.anatomy).anywhere

    def require(self, origin: Origin | None, width: int | None, what: str = "the edit") -> None:
        """Raise unless a tensor of this width, made on the model `origin`, can be used here."""
        source = "" if origin is None else f" from {origin}"
        if width is not None and as_whole(width, "width") != self.d_model:
            raise CredmechError(
                f"Cannot use {what}{source}, of width {width}, on {self.name}, of width "
                f"{self.d_model}."
            )
        if origin is not None and not origin.matches(self.origin):
            raise CredmechError(
                f"Cannot use {what}{source} on {self.name}: it comes from another model's weights. "
                f"{origin.contrast(self.origin)}"
            )

    def sites(self, site: str | Site | Iterable[str | Site], layers: Indices = None) -> list[Site]:
        """The sites that a kind such as `"resid_post"`, a full name, or a list of them stands for.

        A kind stands for every layer, or for `layers`; negative ones count from the end.
        """
        listed = as_layers(layers)
        sites: list[Site] = []
        for name in as_list(site, "site"):
            first = Site.parse(name) if Site.is_name(name) else Site.of(str(name), 0)
            depth = self.anatomy.depth(first)
            numbers = range(depth or 1) if listed is None or listed == "all" else listed
            chosen = [layer + depth * (-depth <= layer < 0) for layer in numbers]
            if not Site.is_name(name):
                sites += [Site(first.kind, layer) for layer in chosen]
            elif listed is not None and first.in_block and set(chosen) != {first.layer}:
                raise CredmechError(f"{name} names its layer; use layers= with a kind of site.")
            else:
                sites.append(first)
        if not sites:
            raise CredmechError("No site or layer was chosen.")
        with self.anatomy.locked():
            for chosen_site in sites:
                self.anatomy.require(chosen_site)
        return list(dict.fromkeys(sites))

    def n_heads(self, site: str | Site) -> int:
        """How many heads one site has. At `k`, `v` and `rot_k` these are the KV heads."""
        (parsed,) = self.sites(Site.parse(site))
        if not parsed.spec.by_head:
            raise CredmechError(f"{parsed} has no heads.")
        with self.anatomy.locked():
            return self.anatomy.n_heads(parsed)

    def tokens(self, prompt: Prompt | str) -> list[str]:
        """The prompt as the model reads it, one string a token."""
        return self.spell(self.prompt_encoder.encode(as_prompts(prompt)[0]).ids)

    def spell(self, ids: Iterable[int]) -> list[str]:
        """Each token id as a string, decoded alone."""
        return [self.tokenizer.decode([token]) for token in _token_ids(ids)]

    def spell_text(self, ids: Iterable[int]) -> list[str]:
        """Running text as one string a token, which join to the decoded text.

        A character that takes several tokens goes to the last of them.
        """
        return spelling.spell_text(self.tokenizer, _token_ids(ids))

    def positions(self, prompt: Prompt | str, at: At, site: str | Site = "resid_post") -> list[int]:
        """The indices of the tokens that `at` names; at the image encoder's sites, of its rows."""
        encoded = self.prompt_encoder.encode(as_prompts(prompt)[0])
        return list(encoded.positions_in(self.sites(site)[0], at))

    def boxes(
        self, prompt: Prompt, at: At = "image", site: str | Site = "resid_post"
    ) -> tuple[Int[Tensor, " position"], Float[Tensor, "position 4"]]:
        """Which image each of `positions` shows, and its (left, top, right, bottom) in pixels.

        They are -1 and NaN for what shows no part of an image.
        """
        encoded, first_site = self.prompt_encoder.encode(as_prompts(prompt)[0]), self.sites(site)[0]
        return encoded.boxes_in(first_site, encoded.positions_in(first_site, at))

    @contextmanager
    def remember(self, max_bytes: int = 2**30) -> Iterator[None]:
        """Keep up to `max_bytes` of work across this thread's calls.

        That is encoded images, and for calls with gradients all that lies before their edits.
        """
        outer, max_bytes = self.scope.memory, as_whole(max_bytes, "max_bytes", 0)
        self.scope.memory = outer or BoundedCache(max_bytes)
        try:
            yield
        finally:
            self.scope.memory = outer

    @contextmanager
    def hooks(self, fwd_hooks: Hooks = (), bwd_hooks: Hooks = ()) -> Iterator["Model"]:
        """Attach `(name or filter, fn(tensor, hook))` pairs for the length of a `with` block.

        In a score the functions see each sequence once, alone and whole. In a reply they see the
        prompt once and then each new token. Other threads' calls do not run the functions.
        """
        if bwd_hooks:
            with self.anatomy.locked():
                require_gradients(self.anatomy)
        with hooks.attached(self.anatomy, fwd_hooks, bwd_hooks):
            yield self

    def __call__(
        self,
        prompts: Inputs,
        return_type: ReturnType = "logits",
        padding_side: batch.Side = "left",
        attention_mask: Int[Tensor, "*batch position"] | None = None,
    ) -> Any:
        """Run prompts or token ids as one batch, for fp32 logits `[batch, position, vocab]`.

        Ragged prompts are padded on the left, so position -1 is every prompt's last token. For
        padded ids, `attention_mask` is 0 on the padding; without it, pad tokens at either end are.
        """
        return self._call(prompts, return_type, padding_side, attention_mask)[0]

    def _call(
        self,
        prompts: Inputs,
        return_type: ReturnType,
        padding_side: batch.Side,
        attention_mask: Tensor | None,
    ) -> tuple[Any, Int[Tensor, "batch 2 position"]]:
        """The output, and each token's position and id. Padding has the position -1."""
        if return_type not in ("logits", "loss", "both", None):
            raise CredmechError(f"return_type is logits, loss, both or None, not {return_type!r}.")
        if return_type in ("loss", "both"):
            require_token_loss(self.anatomy)
        with self.anatomy.locked(), ExitStack() as stack, evaluating(self.hf):
            require_usable(self.hf)
            inputs = self._inputs(prompts, padding_side, attention_mask)
            ids, mask = inputs["input_ids"], inputs["attention_mask"]
            if self.anatomy.is_prefix_lm:
                inputs["token_type_ids"] = torch.zeros_like(ids)
            read_in_fp32(stack, self.anatomy.head)
            if not mask.all():
                require_inert_padding(self.anatomy, ids, mask)
                batch.count_from_mask(stack, self.anatomy, mask)
            logits = self.anatomy.forward(batch.on_device(inputs, self.anatomy))[0].cpu()
        if isinstance(prompts, Tensor) and attention_mask is None:
            mask = mask * batch.guess_mask(ids, self.tokenizer, "right")
        tokens = torch.stack([mask.cumsum(1) * mask - 1, ids], 1)
        if return_type in ("logits", None):
            return logits if return_type else None, tokens
        counted = (mask[:, :-1] * mask[:, 1:]).bool()
        loss = functional.cross_entropy(logits[:, :-1][counted], ids[:, 1:][counted])
        return loss if return_type == "loss" else (logits, loss), tokens

    def run_with_hooks(
        self,
        prompts: Inputs,
        fwd_hooks: Hooks = (),
        bwd_hooks: Hooks = (),
        *,
        return_type: ReturnType = "logits",
        padding_side: batch.Side = "left",
        attention_mask: Int[Tensor, "*batch position"] | None = None,
    ) -> Any:
        """Call the model with hooks attached. Backward hooks fire on a later `.backward()`."""
        with self.hooks(fwd_hooks, bwd_hooks):
            return self(prompts, return_type, padding_side, attention_mask)

    def run_with_cache(
        self,
        prompts: Inputs,
        names_filter: NamesFilter = None,
        *,
        incl_bwd: bool = False,
        remove_batch_dim: bool = False,
        return_type: ReturnType = "logits",
        padding_side: batch.Side = "left",
        attention_mask: Int[Tensor, "*batch position"] | None = None,
    ) -> tuple[Any, Activations]:
        """Call the model, and keep whole `[batch, position, ...]` activations.

        With `incl_bwd` and `return_type="loss"`, the loss's gradients are kept as `name + "_grad"`.
        """
        incl_bwd = as_flag(incl_bwd, "incl_bwd")
        remove_batch_dim = as_flag(remove_batch_dim, "remove_batch_dim")
        if incl_bwd and return_type != "loss":
            raise CredmechError(
                'incl_bwd needs a number to differentiate: pass return_type="loss".'
            )
        cached: dict[str, Tensor] = {}
        tracked: dict[str, Tensor] = {}

        def keep(name: str, value: Float[Tensor, "batch position *d"]) -> Tensor:
            cached[name] = _to_cpu(value)
            if incl_bwd:
                tracked[name] = hooks.track(value)
            return tracked[name].clone() if incl_bwd else value

        with_gradients = incl_bwd or torch.is_grad_enabled()
        with self.anatomy.locked(), ExitStack() as stack, torch.set_grad_enabled(with_gradients):
            if incl_bwd:
                require_gradients(self.anatomy)
            names = hooks.select(self.anatomy, names_filter)
            batch_size = hooks.watch_batch(stack, self.anatomy)
            for name in names:
                self.anatomy.attach(stack, name, partial(keep, name), batch_size)
            output, tokens = self._call(prompts, return_type, padding_side, attention_mask)
        names_are_listed = isinstance(names_filter, str | list | tuple)
        unfired = [name for name in names if name not in cached]
        if unfired and (names_are_listed or not cached):
            raise CredmechError(
                f"The hook at {unfired[0]} never fired, so nothing was cached there."
            )
        if incl_bwd:
            gradients = torch.autograd.grad(output, list(tracked.values()), materialize_grads=True)
            cached |= {f"{n}_grad": _to_cpu(g) for n, g in zip(tracked, gradients, strict=True)}
        if remove_batch_dim:
            if any(len(value) != 1 for value in cached.values()):
                raise CredmechError("remove_batch_dim needs a batch of one prompt.")
            cached = {name: value[0] for name, value in cached.items()}
        acts = Activations(cached, self.origin, self.n_layers, n_vision_layers=self.n_vision_layers)
        if not remove_batch_dim:
            acts.tokens, acts.token_info = list(tokens), token_info(self.prompt_encoder, "all")
        return output, acts

    def _inputs(self, prompts: Inputs, side: batch.Side, mask: Tensor | None) -> dict[str, Any]:
        if isinstance(prompts, Tensor):
            inputs = batch.from_ids(prompts, mask, self.tokenizer)
            self.prompt_encoder.require_fit("the batch of token ids", inputs["input_ids"].shape[1])
        elif mask is not None:
            raise CredmechError("attention_mask goes with token ids; prompts get their own.")
        else:
            encoded = [self.prompt_encoder.encode(p, i) for i, p in enumerate(as_prompts(prompts))]
            require_equal_images(self.anatomy, encoded)
            lengths = [len(prompt.ids) for prompt in encoded]
            inputs = batch.pad([prompt.ids for prompt in encoded], side, self.filler_id)
            inputs |= batch.per_token_inputs(encoded, lengths, side) | batch.visual_inputs(encoded)
        fewest, most = inputs["attention_mask"].sum(1).aminmax()
        limit = self.anatomy.position_limit
        if limit is not None and fewest <= limit < most:
            raise CredmechError(
                f"This model encodes positions differently past {limit} tokens, and one batch "
                "cannot hold prompts from both sides of that. Run them apart."
            )
        return inputs


def _token_ids(ids: Iterable[int]) -> list[int]:
    """Check token ids. Those past the tokenizer's vocabulary are allowed: they decode to ""."""
    return [as_whole(token, "Each of ids", 0, 2**31) for token in as_list(ids, "ids", ordered=True)]


def _to_cpu(value: Tensor) -> Tensor:
    dtype = torch.float32 if value.is_floating_point() else None
    return value.detach().to("cpu", dtype, copy=True)
