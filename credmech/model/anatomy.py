"""A model's parts, found by structure, and the way to reach each site."""

import inspect
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.branches import Branches, Point
from credmech.model.opaque import has_replaced_forward
from credmech.model.points import attach_inside, check_middles, find_points, rewritten_blocks
from credmech.model.precision import Precision, convolutions_in_fp32, precision_of
from credmech.model.skipping import Skipping
from credmech.model.torch_hooks import (
    Change,
    Stop,
    evaluating,
    on_input,
    on_output,
    override,
    unhooked,
)
from credmech.model.turns import turns_of
from credmech.sites import NATIVE, Found, Site

_PROBE = "The quick brown fox jumps over the lazy dog"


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


@dataclass
class _Probed:
    """What short passes have found. It holds for as long as the `modules` stay the same."""

    modules: Hashable
    branches: list[Branches] | None = None
    rewritten: Collection[nn.Module] = ()
    middles_checked: bool = False
    skipping: Skipping | None = None
    starts: tuple[int, ...] | None = None
    examples: dict[Site, Tensor] = field(default_factory=dict)


class Anatomy:
    """The blocks, head and sites of a transformers model, which stays unmodified.

    `hf` is the model that is called, and `core` the transformers model within any PEFT wrapper.
    """

    has_shortcuts = True

    def __init__(self, hf: Any, tokenizer: Any, parts: Parts) -> None:
        self.hf = self.root = hf
        self.core = core = hf.get_base_model() if hasattr(type(hf), "get_base_model") else hf
        self.parts = parts
        self.config = core.config.get_text_config()
        self.turns = turns_of(core)
        self._probe_ids = torch.tensor([tokenizer(_PROBE)["input_ids"][:8]])
        self._blocks = parts.blocks or _find_blocks(core, self.config)
        _submodule(core, self._blocks, "blocks")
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
        self._last_probed = _Probed(None)
        self._is_current = False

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
        with self.turns.lock, convolutions_in_fp32:
            if self.turns.in_pass:
                raise CredmechError("A hook or an edit cannot call the model that it runs in.")
            self._is_current = False
            yield

    def forward(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """The logits, and the KV cache if one was asked for."""
        with ExitStack() as stack:
            override(stack, self.turns, "in_pass", True)
            return self._call(inputs)

    def probe(self) -> None:
        """A short pass through the blocks."""

        def stop(state: Tensor) -> Tensor:
            raise Stop

        with ExitStack() as stack, suppress(Stop):
            on_input(stack, self.head, stop)
            self.forward({"input_ids": self._probe_ids.to(self.device)})

    def names(self) -> list[str]:
        """Every site that is right for this model, in the order of a forward pass."""
        sites = (Site(kind, layer) for layer in range(self.n_layers) for kind in NATIVE)
        return [site.name for site in sites if self.why_not(site) is None]

    def why_not(self, site: Site) -> str | None:
        """Why a site cannot be used on this model, if it cannot."""
        if not 0 <= site.layer < self.n_layers:
            return f"the layers are 0 to {self.n_layers - 1}"
        if site.kind not in NATIVE:
            return f"the kinds of site are {', '.join(NATIVE)}; a TransformerBridge has more"
        if site.spec.found in (Found.BLOCK_INPUT, Found.BLOCK_OUTPUT):
            return None
        point = self._point(site)
        return f"{point} (Parts can name the modules)" if isinstance(point, str) else None

    def where(self, site: Site) -> str:
        """In words, which tensor a usable site is."""
        found = site.spec.found
        if found in (Found.BLOCK_INPUT, Found.BLOCK_OUTPUT):
            return found.value
        point = self._point(site)
        assert isinstance(point, Point)
        scale = f", times {point.scale:g}" if point.scale != 1 else ""
        heads = f", {point.heads} heads" if point.heads else ""
        return f"{found.value} {point.path}{scale}{heads}"

    def require(self, site: Site) -> None:
        """Raise unless the site is right for this model."""
        if why := self.why_not(site):
            raise CredmechError(f"There is no site {site} in {type(self.core).__name__}: {why}.")

    def attach(self, stack: ExitStack, name: str, change: Change, batch: list[int]) -> None:
        """Pass a site's `[batch, position, ...]` tensor through `change` until `stack` closes.

        `batch[0]` is the batch size at the time of a pass: some modules flatten that axis away.
        """
        site = Site.parse(name)
        self.require(site)
        block = self.blocks[site.layer]
        if site.spec.found is Found.BLOCK_INPUT:
            on_input(stack, block, change)
        elif site.spec.found is Found.BLOCK_OUTPUT:
            on_output(stack, block, change)
        else:
            point = self._point(site)
            assert isinstance(point, Point)
            attach_inside(stack, block, site.kind, point, change, batch)

    def example(self, site: Site) -> Float[Tensor, "position *d"]:
        """A few rows of activations at a site, in fp32 on their own device."""
        examples = self._probed.examples

        def keep(value: Tensor) -> Tensor:
            rows = value.movedim(site.spec.position_axis, 1)[0]
            examples[site] = rows.to(torch.float32, copy=True)
            raise Stop

        if site not in examples:
            self.require(site)
            with self.undisturbed(), ExitStack() as stack:
                self.attach(stack, site.name, keep, [1])
                self.probe()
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
            modules = (self.hf.dtype, self.precision, self.device, hash(tuple(parts)))
            if modules != self._last_probed.modules:
                self._last_probed = _Probed(modules)
            self._is_current = True
        return self._last_probed

    def _point(self, site: Site) -> Point | str:
        """Where a site inside a block is, or why it cannot be right."""
        probed, blocks = self._probed, self.blocks
        if probed.branches is None:
            n_heads = self.parts.n_heads or getattr(self.config, "num_attention_heads", None)
            named = {kind: path for kind in NATIVE if (path := getattr(self.parts, kind, None))}
            for block in blocks:
                for kind, path in named.items():
                    _submodule(block, path, kind)
            with self.undisturbed(keep=blocks):
                probed.rewritten = rewritten_blocks(blocks, self.probe)
            with self.undisturbed(keep=probed.rewritten):
                tokens = self._probe_ids.shape[1]
                probed.branches = find_points(blocks, self.probe, tokens, named, n_heads)
        if site.spec.found is Found.RESIDUAL and not probed.middles_checked:
            with self.undisturbed(keep=probed.rewritten):
                check_middles(blocks, self.probe, probed.branches)
            probed.middles_checked = True
        return probed.branches[site.layer][site.kind]

    def _call(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        output = self.hf(**{"use_cache": False, "return_dict": True, **inputs})
        return output.logits, output.get("past_key_values", output.get("cache_params"))


def _submodule(root: nn.Module, path: str, part: str) -> nn.Module:
    try:
        return root.get_submodule(path)
    except AttributeError as error:
        raise CredmechError(f"Parts({part}={path!r}) names no module: {error}") from error


def _find_blocks(hf: Any, config: Any) -> str:
    """The path of the outermost list under the decoder with one module for each layer."""
    inside = set(hf.get_decoder().modules())
    depth = getattr(config, "num_hidden_layers", None)
    lists = [
        (path, module)
        for path, module in hf.named_modules()
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if not lists:
        raise CredmechError(
            f"Found no list of {depth} blocks in {type(hf).__name__}; name it with "
            "Parts(blocks=...)."
        )
    return max(lists, key=lambda found: sum(p.numel() for p in found[1].parameters()))[0]
