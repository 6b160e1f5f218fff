"""A model's parts, found by structure, and the way to reach each site."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import BatchFeature

from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.model.hooks.computed import Demand
from credmech.model.hooks.lock import turns_of
from credmech.model.hooks.opaque import has_replaced_forward
from credmech.model.hooks.precision import Precision, convolutions_in_fp32, precision_of
from credmech.model.hooks.torch_hooks import (
    Change,
    Stop,
    evaluating,
    on_input,
    on_output,
    override,
    stop,
    unhooked,
)
from credmech.model.sites.bypass import find_successors, on_bypass
from credmech.model.sites.embedding import at_image_tokens, on_embeddings
from credmech.model.sites.skipping import Skipping
from credmech.model.sites.token_mixing import Mixer, find_mixers
from credmech.model.sites.tower import Tower
from credmech.model.vision.encoder import cross_attends, find_vision_blocks
from credmech.sites import NATIVE, VISION, Found, Site

_PROBE = "The quick brown fox jumps over the lazy dog"
_PROBE_TOKENS = 8
_RECORDED = ("output_router_logits", "output_attentions")


@dataclass(frozen=True)
class Parts:
    """Name the parts of a model that credmech cannot find by itself.

    Args:
        blocks: The path of the decoder's list of blocks, such as `"model.layers"`.
        head: The path of the module that makes the logits.
        attn_out: Within a block, the module whose output attention adds to the stream.
        mlp_out: Likewise for the MLP.
        resid_mid: Within a block, the module that receives the stream after attention.
        z: Within a block, the module that receives the heads' outputs side by side.
        n_heads: How many heads that is, if not the config's `num_attention_heads`.
    """

    blocks: str | None = None
    head: str | None = None
    attn_out: str | None = None
    mlp_out: str | None = None
    resid_mid: str | None = None
    z: str | None = None
    n_heads: int | None = None

    def __post_init__(self) -> None:
        if self.n_heads is not None:
            object.__setattr__(self, "n_heads", as_whole(self.n_heads, "n_heads", 1))


@dataclass
class _Probed:
    """What short passes have found. It holds for as long as the `modules` stay the same."""

    modules: Hashable
    towers: dict[bool, Tower] = field(default_factory=dict)
    skipping: Skipping | None = None
    starts: tuple[int, ...] | None = None
    mixers: set[Mixer] | None = None
    successors: dict[int, nn.Module] | None = None
    examples: dict[Site, Tensor] = field(default_factory=dict)


class Anatomy:
    """The blocks, head and sites of a transformers model, which stays unmodified.

    `hf` is the model that is called, and `core` the transformers model within any PEFT wrapper.
    `config` is the decoder's, and `block_config` its first block's: sizes may differ by layer.
    `pictured` gives the model's inputs for one small image; the `Model` sets it.
    `is_prefix_lm` is set on admission: a prompt attends both ways, as in PaliGemma.
    """

    has_shortcuts = True
    is_prefix_lm = False
    pictured: Callable[[], Mapping[str, Any]]

    def __init__(self, hf: Any, tokenizer: Any, parts: Parts) -> None:
        self.hf = self.root = hf
        self.core = core = hf.get_base_model() if hasattr(type(hf), "get_base_model") else hf
        self.parts = parts
        self.config = core.config.get_text_config()
        varies = self.config.is_heterogeneous
        self.block_config = self.config.per_layer_config[0] if varies else self.config
        self.turns = turns_of(core)
        self._probe_ids = torch.tensor([tokenizer(_PROBE)["input_ids"][:_PROBE_TOKENS]])
        self._blocks = parts.blocks or _find_blocks(core, self.config)
        _submodule(core, self._blocks, "blocks")
        self._vision_blocks = find_vision_blocks(core)
        if self.head is None:
            raise CredmechError(
                f"{type(hf).__name__} has no language-model head. Load it as a causal or "
                "image-text model, or name the head with Parts(head=...)."
            )
        steps = self._blocks.split(".")
        above = [core.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
        depth = max(depth for depth, owner in enumerate(above) if hasattr(owner, "config"))
        self.decoder = above[depth]
        self.owners = above[:depth] or [core]
        self.takes_positions = "position_ids" in inspect.signature(self.decoder.forward).parameters
        self.cross_attends = cross_attends(core)
        self._last_probed = _Probed(None)
        self.turn_cache: dict[str, Any] | None = None
        self._is_current = self._in_turn = False

    @property
    def blocks(self) -> Any:
        return self.core.get_submodule(self._blocks)

    @property
    def head(self) -> Any:
        """The module that makes the logits. An adapter may have wrapped it since the last call."""
        if self.parts.head:
            return _submodule(self.core, self.parts.head, "head")
        return self.core.get_output_embeddings()

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def vision_blocks(self) -> Any:
        """The image encoder's blocks. A text-only model has none."""
        return self.core.get_submodule(self._vision_blocks) if self._vision_blocks else ()

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights sit on `meta`; accelerate moves their inputs."""
        device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def precision(self) -> Precision:
        """What the blocks compute in, for the present thread."""
        return precision_of(self.blocks[0], self.hf.dtype, self.device)

    @cached_property
    def position_limit(self) -> int | None:
        """The length past which the position scheme changes for all tokens (LongRoPE), if any.

        Dynamic scaling changes only past the context, where prompts are refused.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        schemes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
        key = "original_max_position_embeddings"
        return min((s[key] for s in schemes if s.get("rope_type") == "longrope"), default=None)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have the model to this thread alone. It may have been changed since the last turn."""
        with self.turns.lock, convolutions_in_fp32, ExitStack() as stack:
            if self.turns.in_pass:
                raise CredmechError("A hook or an edit cannot call the model that it runs in.")
            self._is_current &= self._in_turn
            override(stack, self, "_in_turn", True)
            if self.turn_cache is None:
                override(stack, self, "turn_cache", {})
            yield

    def forward(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """The logits, and the KV cache if one was asked for."""
        with ExitStack() as stack:
            override(stack, self.turns, "in_pass", True)
            return self._call(inputs)

    def probe(self, inputs: Mapping[str, Any] | None = None) -> None:
        """A pass through the blocks, by default of a few tokens."""
        with ExitStack() as stack, suppress(Stop):
            on_input(stack, self.head, stop)
            self.forward(inputs or {"input_ids": self._probe_ids.to(self.device)})

    def probe_vision(self) -> None:
        """A pass of one small image through the image encoder's blocks."""
        with ExitStack() as stack, suppress(Stop):
            on_output(stack, self.vision_blocks[-1], stop)
            self.forward(BatchFeature(self.pictured()).to(self.device, dtype=self.hf.dtype))

    def names(self, vision: bool = False) -> list[str]:
        """The decoder's sites that are right for this model, or those of `vision`, in order."""
        prefix, blocks = (VISION, self.vision_blocks) if vision else ("", self.blocks)
        sites = [Site(prefix + kind, layer) for layer in range(len(blocks)) for kind in NATIVE]
        sites.append(Site("vision.projected" if vision else "embed", 0))
        return [s.name for s in sorted(sites, key=lambda s: s.order) if self.why_not(s) is None]

    def why_not(self, site: Site) -> str | None:
        """Why a site cannot be used on this model, if it cannot."""
        if site.kind.startswith(VISION) and not self._vision_blocks:
            return "no image encoder was found in it"
        depth = self.depth(site)
        if not 0 <= site.layer < depth:
            return f"the layers are 0 to {depth - 1}"
        if site.kind == "vision.projected" and self.cross_attends:
            return "its images reach the decoder by cross-attention, and not as tokens"
        if not site.in_block:
            has_tokens = site.kind == "embed" or hasattr(self.core.config, "image_token_id")
            return None if has_tokens else "it has no image tokens"
        if site.spec.name not in NATIVE:
            return (
                f"the kinds of site are embed, {', '.join(NATIVE)}, those after '{VISION}' and "
                "vision.projected; a TransformerBridge has more"
            )
        point = self.tower(site).point(site.spec.name, site.layer)
        if not isinstance(point, str):
            return None
        can_name = hasattr(self.parts, site.kind)
        return f"{point} (Parts can name the modules)" if can_name else point

    def where(self, site: Site) -> str:
        """In words, which tensor a usable site is."""
        found = site.spec.found
        if found in (Found.BLOCK_INPUT, Found.BLOCK_OUTPUT, Found.EMBEDDING):
            return found.value
        point = self.tower(site).usable(site.spec.name, site.layer)
        factor = point.scale if isinstance(point.scale, str) else f"{point.scale:g}"
        scale = f", times {factor}" if point.scale != 1 else ""
        heads = f", {point.heads} heads" if point.heads else ""
        return f"{found.value} {point.path}{scale}{heads}"

    def depth(self, site: Site) -> int:
        """How many blocks there are where a site lies: in the decoder or the image encoder."""
        return len(self.vision_blocks) if site.in_encoder else self.n_layers

    def layers_with(self, kind: str) -> list[int]:
        """The layers in which a kind of site can be used."""
        depth = self.depth(Site(kind, 0))
        return [layer for layer in range(depth) if self.why_not(Site(kind, layer)) is None]

    def require(self, site: Site) -> None:
        """Raise unless the site is right for this model."""
        if why := self.why_not(site):
            others = self.layers_with(site.kind) if site.spec.component else []
            is_hybrid = others and not why.startswith("the layers are")
            advice = f" It is in layers={others}." if is_hybrid else ""
            model = type(self.core).__name__
            raise CredmechError(f"There is no site {site} in {model}: {why}.{advice}")

    def n_heads(self, site: Site) -> int:
        """How many heads a usable site has."""
        return self.tower(site).usable(site.spec.name, site.layer).heads

    def tower(self, site: Site) -> Tower:
        """The blocks that a site lies in."""
        towers = self._probed.towers
        if site.in_encoder not in towers:
            towers[site.in_encoder] = self._encoder() if site.in_encoder else self._decoder()
        return towers[site.in_encoder]

    @property
    def decoder_tower(self) -> Tower:
        """The decoder's blocks."""
        return self.tower(Site("resid_pre", 0))

    def attach(self, stack: ExitStack, name: str, change: Change, batch: list[int]) -> None:
        """Pass a site's whole tensor, as a hook function gets it, through `change`.

        `batch[0]` is the batch size at the time of a pass: some modules flatten that axis away.
        """
        site = Site.parse(name)
        self.require(site)
        if site.kind == "vision.projected":
            change = at_image_tokens(stack, self.core, change)
        if site.in_encoder and site.spec.by_key and self.tower(site).packs_images:
            raise CredmechError(
                f"{site} is no one tensor: this encoder attends within each image or window apart. "
                "Use cache, attention or an edit."
            )
        self.on_tokens(stack, site, change, batch)

    def on_tokens(self, stack: ExitStack, site: Site, change: Change, batch: list[int]) -> None:
        """`attach`, except that `vision.projected` holds the text's tokens too."""
        self.require(site)
        if site.in_block:
            lanes = [1] if site.in_encoder else batch
            self.tower(site).attach(stack, site.spec.name, site.layer, change, lanes)
            if site.kind in ("resid_pre", "resid_post") and site.layer in self._successors:
                block, successor = self.blocks[site.layer], self._successors[site.layer]
                on_bypass(stack, block, successor, site, change)
        else:
            embedding = self.hf.get_input_embeddings()
            on_embeddings(stack, self.decoder, embedding, change, first=site.kind != "embed")

    def demand(self, stack: ExitStack, site: Site, demand: Demand, batch: list[int]) -> None:
        """Have some tokens of a computed site served until `stack` closes."""
        self.require(site)
        self.tower(site).demand(stack, site.layer, demand, [1] if site.in_encoder else batch)

    def example(self, site: Site) -> Float[Tensor, "position *d"]:
        """A few rows of activations at a site, in fp32 on their own device."""
        examples = self._probed.examples

        def keep(value: Tensor) -> Tensor:
            rows = value.movedim(site.spec.position_axis, 1)[0, :_PROBE_TOKENS]
            examples[site] = rows.to(torch.float32, copy=True)
            raise Stop

        if site not in examples:
            self.require(site)
            with self.undisturbed(), ExitStack() as stack:
                self.on_tokens(stack, site, keep, [1])
                (self.probe_vision if site.in_encoder else self.probe)()
        if site not in examples:
            raise CredmechError(f"The hook at {site} never fired: the model does not run it.")
        return examples[site]

    @property
    def skipping(self) -> Skipping:
        """The means to start a pass at a later block."""
        probed = self._probed
        if probed.skipping is None:
            with self.undisturbed():
                probed.skipping = Skipping(self.blocks, self.probe)
        return probed.skipping

    @property
    def starts(self) -> tuple[int, ...]:
        """The layers at which a pass can begin."""
        probed, skipping = self._probed, self.skipping
        if probed.starts is None:
            with self.undisturbed():
                probed.starts = skipping.find_starts()
        return probed.starts

    @property
    def mixers(self) -> set[Mixer]:
        """All that mixes tokens in the decoder."""
        probed = self._probed
        if self.cross_attends or not self.has_shortcuts:
            return {Mixer.UNKNOWN}
        if probed.mixers is None:
            ids = torch.cat([self._probe_ids, self._probe_ids.roll(1)]).to(self.device)
            ids[1, -1] = ids[0, -1]
            with self.undisturbed():
                config, eps = self.core.config, self.precision.eps
                probed.mixers = find_mixers(self.blocks, self.probe, config, ids, eps)
        return probed.mixers

    @contextmanager
    def undisturbed(self, keep: Collection[nn.Module] = ()) -> Iterator[None]:
        """Probe the model with no dropout, gradients or hooks, and with no replaced `forward`
        outside the modules to `keep`.
        """
        with ExitStack() as stack, unhooked(self.root), evaluating(self.hf):
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            for module in self.hf.modules():
                # Under accelerate, a module's first `forward` is the one that fetches its weights.
                needed = module in keep or "_hf_hook" in vars(module)
                if has_replaced_forward(module) and not needed:
                    override(stack, module, "forward", MethodType(type(module).forward, module))
            yield

    @property
    def _probed(self) -> _Probed:
        if not self._is_current:
            parts = [(id(m), type(m), id(vars(m).get("forward"))) for m in self.hf.modules()]
            kernel = self.config._attn_implementation
            modules = (self.hf.dtype, self.precision, self.device, kernel, hash(tuple(parts)))
            if modules != self._last_probed.modules:
                self._last_probed = _Probed(modules)
            self._is_current = True
        return self._last_probed

    @property
    def _successors(self) -> dict[int, nn.Module]:
        """For each block that text alone leaves out, the next module that runs."""
        probed = self._probed
        if probed.successors is None and self.cross_attends:
            with self.undisturbed():
                probed.successors = find_successors(self.decoder, self.blocks, self.probe)
        return probed.successors or {}

    def _decoder(self) -> Tower:
        n_heads = self.parts.n_heads or getattr(self.block_config, "num_attention_heads", None)
        named = {kind: path for kind in NATIVE if (path := getattr(self.parts, kind, None))}
        for block in self.blocks:
            for kind, path in named.items():
                _submodule(block, path, kind)
        return Tower(self.blocks, self.probe, self.undisturbed, named, n_heads, self.precision.eps)

    def _encoder(self) -> Tower:
        config = getattr(self.core.config, "vision_config", None)
        n_heads = getattr(config, "num_attention_heads", getattr(config, "num_heads", None))
        blocks, eps = self.vision_blocks, self.precision.eps
        return Tower(blocks, self.probe_vision, self.undisturbed, {}, n_heads, eps, is_encoder=True)

    def _call(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        options = {"use_cache": False, "return_dict": True}
        if not self.hf._forward_hooks:  # Nothing else reads these, and skipped blocks have none.
            options |= {name: False for name in _RECORDED if getattr(self.config, name, False)}
        output = self.hf(**{**options, **inputs})
        return output.logits, output.get("past_key_values")


def _submodule(root: nn.Module, path: str, part: str) -> nn.Module:
    try:
        return root.get_submodule(path)
    except AttributeError as error:
        raise CredmechError(f"Parts({part}={path!r}) names no module: {error}") from error


def _find_blocks(hf: Any, config: Any) -> str:
    """The path of the outermost list under the decoder with one module for each layer."""
    decoder = hf.get_decoder()  # ModernBERT has a head of that name.
    inside = set((hf if decoder is hf.get_output_embeddings() else decoder).modules())
    depth = getattr(config, "num_hidden_layers", None)
    lists = [
        (path, module)
        for path, module in hf.named_modules()
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if not lists:
        raise CredmechError(
            f"Found no list of blocks in {type(hf).__name__} that fits its config's "
            f"num_hidden_layers={depth}; name it with Parts(blocks=...)."
        )
    return max(lists, key=lambda found: sum(p.numel() for p in found[1].parameters()))[0]
