"""Find a model's blocks, head and sites from its structure, with no table of model families."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import BatchFeature

from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.model.adapters import switch_adapters
from credmech.model.hooks.cudnn import exact_kernels
from credmech.model.hooks.lock import lock_of
from credmech.model.hooks.opaque import has_replaced_forward
from credmech.model.hooks.precision import Precision, precision_of
from credmech.model.hooks.quantized import decompress
from credmech.model.hooks.torch_hooks import (
    Stop,
    evaluating,
    on_input,
    on_output,
    override,
    stop,
    unhooked,
)
from credmech.model.hooks.walk import all_modules
from credmech.model.sharding import Shards, is_sharded
from credmech.model.sites.skipping import Skipping
from credmech.model.sites.token_mixing import Mixer, find_mixers
from credmech.model.sites.tower import Tower
from credmech.model.vision.encoder import cross_attends, dummy_image_inputs, find_vision_blocks
from credmech.sites import NATIVE, VISION, Site

_PROBE_TEXT = "The quick brown fox jumps over the lazy dog"
PROBE_TOKENS = 8
_RECORDERS = ("output_router_logits", "output_attentions")

T = TypeVar("T")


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


class Structure:
    """The blocks, head and sites of a transformers model, which stays unmodified.

    Attributes:
        hf: The model that is called.
        core: The transformers model inside any PEFT wrapper.
        config: The decoder's config.
        block_config: That of its first block, since sizes may differ by layer.
        owners: The modules that contain the decoder, outermost first.
        is_prefix_lm: Whether a prompt attends both ways, as in PaliGemma. `require_causal` sets it.
        shards: Set if transformers has sharded the model over several processes.
        adapters_off: Whether PEFT adapters are off while the model is locked.
    """

    is_bridge = False
    is_prefix_lm = False
    adapters_off = False

    def __init__(self, hf: Any, processor: Any, parts: Parts) -> None:
        self.hf = self.root = hf
        self.core = core = hf.get_base_model() if hasattr(type(hf), "get_base_model") else hf
        decompress(core)
        self.parts = parts
        self.config = core.config.get_text_config()
        varies = self.config.is_heterogeneous
        self.block_config = self.config.per_layer_config[0] if varies else self.config
        self.model_lock = lock_of(core)
        self._processor = processor
        tokenizer = getattr(processor, "tokenizer", processor)
        self._probe_ids = torch.tensor([tokenizer(_PROBE_TEXT)["input_ids"][:PROBE_TOKENS]])
        self._blocks = parts.blocks or _find_blocks(core, self.config)
        _submodule(core, self._blocks, "blocks")
        self._vision_blocks = find_vision_blocks(core)
        if self.head is None:
            raise CredmechError(
                f"{type(hf).__name__} has no language-model head. Load it as a causal or "
                "image-text model, or name the head with Parts(head=...)."
            )
        path_parts = self._blocks.split(".")
        ancestors = [core.get_submodule(".".join(path_parts[:n])) for n in range(len(path_parts))]
        depth = max(depth for depth, owner in enumerate(ancestors) if hasattr(owner, "config"))
        self.decoder = ancestors[depth]
        self.owners = ancestors[:depth] or [core]
        self.takes_positions = "position_ids" in inspect.signature(self.decoder.forward).parameters
        self.cross_attends = cross_attends(core)
        self.shards = Shards(core, self.head) if is_sharded(core) else None
        self._fingerprint: Hashable = None
        self._probe_results: dict[Hashable, Any] = {}
        self.locked_cache: dict[str, Any] | None = None
        self._is_current = self._is_locked = False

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
        """The device for inputs. Offloaded weights sit on `meta`; accelerate moves their inputs."""
        device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def precision(self) -> Precision:
        """The precision that the blocks compute in, for the current thread."""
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
    def locked(self) -> Iterator[None]:
        """Lock the model. Another thread, or the user, may have changed it since the last lock."""
        with self.model_lock.lock, exact_kernels, ExitStack() as stack:
            if self.model_lock.in_pass:
                raise CredmechError("A hook or an edit cannot call the model that it runs in.")
            switch_adapters(stack, self.core, off=self.adapters_off)
            self._is_current &= self._is_locked
            override(stack, self, "_is_locked", True)
            self._gather_shards(stack)
            if self.locked_cache is None:
                override(stack, self, "locked_cache", {})
            yield

    def forward(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """The logits, and the KV cache if one was asked for."""
        with exact_kernels, ExitStack() as stack:  # Some probes run without the lock.
            self._gather_shards(stack)
            override(stack, self.model_lock, "in_pass", True)
            return self._call(inputs)

    def probe(self, inputs: Mapping[str, Any] | None = None) -> None:
        """Run a pass that stops before the head, by default on a few tokens."""
        with ExitStack() as stack, suppress(Stop):
            on_input(stack, self.head, stop)
            self.forward(inputs or {"input_ids": self._probe_ids.to(self.device)})

    def probe_vision(self) -> None:
        """Run one small image through the image encoder's blocks."""
        inputs = BatchFeature(dummy_image_inputs(self._processor))
        with ExitStack() as stack, suppress(Stop):
            on_output(stack, self.vision_blocks[-1], stop)
            self.forward(inputs.to(self.device, dtype=self.hf.dtype))

    def names(self, vision: bool = False) -> list[str]:
        """The names of the usable sites of the decoder, or of the image encoder, in order."""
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
        if site.spec.search is None:
            return site.spec.role.value
        point = self.tower(site).usable(site.spec.name, site.layer)
        factor = point.scale if isinstance(point.scale, str) else f"{point.scale:g}"
        scale = f", times {factor}" if point.scale != 1 else ""
        heads = f", {point.heads} heads" if point.heads else ""
        return f"{site.spec.role.value} {point.path}{scale}{heads}"

    def depth(self, site: Site) -> int:
        """How many blocks there are where a site lies: in the decoder or the image encoder."""
        return len(self.vision_blocks) if site.in_encoder else self.n_layers

    def layers_with(self, kind: str) -> list[int]:
        """The layers in which a kind of site can be used."""
        depth = self.depth(Site(kind, 0))
        return [layer for layer in range(depth) if self.why_not(Site(kind, layer)) is None]

    def require(self, site: Site) -> None:
        """Raise unless this model has the site."""
        if reason := self.why_not(site):
            usable_layers = self.layers_with(site.kind) if site.spec.component else []
            is_hybrid = usable_layers and not reason.startswith("the layers are")
            advice = f" It is in layers={usable_layers}." if is_hybrid else ""
            model = type(self.core).__name__
            raise CredmechError(f"There is no site {site} in {model}: {reason}.{advice}")

    def n_heads(self, site: Site) -> int:
        """How many heads a usable site has."""
        return self.tower(site).usable(site.spec.name, site.layer).heads

    def tower(self, site: Site) -> Tower:
        """The stack of blocks that a site lies in."""
        results, key = self._current_results(), ("tower", site.in_encoder)
        if key not in results:
            results[key] = self._encoder() if site.in_encoder else self._decoder()
        return results[key]

    @property
    def decoder_tower(self) -> Tower:
        """The decoder's blocks."""
        return self.tower(Site("resid_pre", 0))

    @property
    def skipping(self) -> Skipping:
        """The means to start a pass at a later block."""
        return self.probed("skipping", lambda: Skipping(self.blocks, self.probe))

    @property
    def starts(self) -> tuple[int, ...]:
        """The layers at which a pass can begin."""
        return self.probed("starts", self.skipping.find_starts)

    @property
    def mixers(self) -> set[Mixer]:
        """Every mechanism that carries information between tokens in the decoder."""
        if self.cross_attends or self.is_bridge:
            return {Mixer.UNKNOWN}
        return self.probed("mixers", self._find_mixers)

    @property
    def has_separate_logits(self) -> bool:
        """Whether the head is a linear layer, and what follows it treats each logit on its own."""
        is_linear = type(self.head) is nn.Linear and not self.is_bridge
        return is_linear and self.probed("separate logits", self._has_separate_logits)

    @contextmanager
    def without_user_hooks(self, keep: Collection[nn.Module] = ()) -> Iterator[None]:
        """Run passes with no dropout, gradients or hooks.

        A `forward` that the user replaced is switched off too, except on the modules in `keep`.
        """
        with ExitStack() as stack, unhooked(self.root), evaluating(self.hf):
            self._gather_shards(stack)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            for module in all_modules(self.hf):
                # Under accelerate, a module's first `forward` is the one that fetches its weights.
                needed = module in keep or "_hf_hook" in vars(module)
                if has_replaced_forward(module) and not needed:
                    override(stack, module, "forward", MethodType(type(module).forward, module))
            yield

    def _gather_shards(self, stack: ExitStack) -> None:
        """Make a sharded model's activations whole, unless a lock has already."""
        if self.shards and self.locked_cache is None:
            self.shards.make_whole(stack)

    def probed(self, key: Hashable, find: Callable[[], T]) -> T:
        """The result of `find`, run without users' hooks, and again if the modules change."""
        results = self._current_results()
        if key not in results:
            with self.without_user_hooks():
                results[key] = find()
        return results[key]

    def _current_results(self) -> dict[Hashable, Any]:
        """What probing has found. It is dropped if the modules changed since the last lock."""
        if not self._is_current:
            modules = [(id(m), type(m), id(vars(m).get("forward"))) for m in all_modules(self.hf)]
            kernel = self.config._attn_implementation
            fingerprint = (self.hf.dtype, self.precision, self.device, kernel, hash(tuple(modules)))
            if fingerprint != self._fingerprint:
                self._fingerprint, self._probe_results = fingerprint, {}
            self._is_current = True
        return self._probe_results

    def _find_mixers(self) -> set[Mixer]:
        ids = torch.cat([self._probe_ids, self._probe_ids.roll(1)]).to(self.device)
        ids[1, -1] = ids[0, -1]
        return find_mixers(self.blocks, self.probe, self.core.config, ids, self.precision.eps)

    def _has_separate_logits(self) -> bool:
        def alike_at_even_columns(logits: Tensor) -> Tensor:
            logits = logits[:, :1].repeat(1, logits.shape[1], 1)
            logits[:, 1, 1::2] = 0
            return logits

        with ExitStack() as stack:
            on_output(stack, self.head, alike_at_even_columns)
            logits = self.forward({"input_ids": self._probe_ids[:, :2].to(self.device)})[0]
        is_whole = logits.shape[-1] == len(self.head.weight)
        return is_whole and torch.equal(logits[:, 0, ::2], logits[:, 1, ::2])

    def _decoder(self) -> Tower:
        n_heads = self.parts.n_heads or getattr(self.block_config, "num_attention_heads", None)
        named = {kind: path for kind in NATIVE if (path := getattr(self.parts, kind, None))}
        for block in self.blocks:
            for kind, path in named.items():
                _submodule(block, path, kind)
        return Tower(
            self.blocks, self.probe, self.without_user_hooks, named, n_heads, self.precision.eps
        )

    def _encoder(self) -> Tower:
        config = getattr(self.core.config, "vision_config", None)
        n_heads = getattr(config, "num_attention_heads", getattr(config, "num_heads", None))
        blocks, eps = self.vision_blocks, self.precision.eps
        return Tower(
            blocks, self.probe_vision, self.without_user_hooks, {}, n_heads, eps, is_encoder=True
        )

    def _call(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        options = {"use_cache": False, "return_dict": True}
        if not self.hf._forward_hooks:  # Nothing else reads these, and skipped blocks have none.
            options |= {name: False for name in _RECORDERS if getattr(self.config, name, False)}
        output = self.hf(**{**options, **inputs})
        return output.logits, output.get("past_key_values")


def _submodule(root: nn.Module, path: str, part: str) -> nn.Module:
    try:
        return root.get_submodule(path)
    except AttributeError as error:
        raise CredmechError(f"Parts({part}={path!r}) names no module: {error}") from error


def _find_blocks(hf: Any, config: Any) -> str:
    """The path of the largest list in the decoder that has one module for each layer."""
    decoder = hf.get_decoder()  # ModernBERT has a head of that name.
    inside = set((hf if decoder is hf.get_output_embeddings() else decoder).modules())
    depth = getattr(config, "num_hidden_layers", None)
    sizes = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in hf.named_modules()
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == depth
    }
    if not sizes:
        raise CredmechError(
            f"Found no list of blocks in {type(hf).__name__} that fits its config's "
            f"num_hidden_layers={depth}; name it with Parts(blocks=...)."
        )
    return max(sizes, key=sizes.__getitem__)
