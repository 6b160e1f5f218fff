"""One interface to any SAELens SAE: `[n, d]` in and out, with checks of its model and site."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import embedding_bag

from credmech.arguments import Indices, as_index, as_indices, as_list
from credmech.engine.placing import require_own_output
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.prompts import Prompt
from credmech.sae.codes import Codes, top_k
from credmech.sae.copying import copy_sae, is_stock
from credmech.sae.devices import has_embedding_bag, usable_device, working_device
from credmech.sae.rows import ActivationData, SiteRows, as_rows
from credmech.sites import VISION, Site
from credmech.store.origin import Origin

if TYPE_CHECKING:
    import sae_lens

SAE: TypeAlias = "sae_lens.SAE"
"""For annotations, since sae_lens takes seconds to import."""

DECODER_BLOCK = (
    r"(?:(?:model|transformer|gpt_neox|decoder|language_model|text_model)\.)*(?:layers|h)[._](\d+)"
)
"""The module names of a decoder's blocks. An image encoder's have other prefixes."""
_HOOK_NAME_ALIASES = {
    DECODER_BLOCK: "resid_post",
    r"blocks\.(\d+)\.hook_out": "resid_post",
    r"blocks\.(\d+)\.hook_in": "resid_pre",
}
_SITES_CHANGED_BY = {
    "fold_value_biases": "hook_(v|z|result)$",
    "refactor_factored_attn_matrices": "hook_(q|k|v|z|result)$",
    "fold_ln": r"ln\w*\.hook_(normalized|out)$",
}
ROWS_AT_ONCE = 1024
_MATRICES_AT_ONCE = 6
"""How many `[ROWS_AT_ONCE, d_sae]` matrices a tool may hold beside the weights."""


class BriefOrigin(dict[str, Any]):
    """`credmech_origin` with a short repr, since it holds thousands of numbers."""

    def __repr__(self) -> str:
        return f"<origin of {self['name']}>"


def bind_sae(sae: SAE, model: Model, site: str | None = None) -> SAE:
    """Declare that an SAE belongs to this model, and to `site`, whatever its metadata says.

    For an SAE trained on a bare tensor, or one that knows the model under another name.
    """
    metadata = sae.cfg.metadata
    bound = model.sites(Site.parse(site or Coder(sae).require_site()))[0]
    if metadata.credmech_module and not site:
        with model.anatomy.locked():
            require_own_output(model, bound, metadata.credmech_module)
    metadata.model_name, metadata.hook_name = model.name, bound.name
    if metadata.credmech_module:
        metadata.credmech_module = None
    metadata.credmech_origin = BriefOrigin(model.origin.to_dict())
    return sae


def as_saes(saes: "SAE | Iterable[SAE]") -> list[SAE]:
    """One SAE or several, as a list. A single SAE is iterable too, so it is told by its `cfg`."""
    return [saes] if hasattr(saes, "cfg") else as_list(saes, "saes", ordered=True)


class Coder:
    """Wraps an SAE's own `encode` and `decode`, so its architecture and normalisation hold.

    Only a plain TopK SAE, such as `train_sae` returns, is computed here instead, sparsely.
    """

    def __init__(self, sae: SAE) -> None:
        if not hasattr(sae, "W_dec") or not hasattr(sae, "cfg"):
            raise CredmechError(f"Give a SAELens SAE, as load_sae returns, not {sae!r:.80}.")
        self.sae, self.d_in, self.d_sae = sae, sae.cfg.d_in, sae.cfg.d_sae
        self.metadata = metadata = sae.cfg.metadata
        kind = sae.cfg.architecture()
        for word, reason in {
            "transcoder": "it maps one site to another",
            "temporal": "it reads whole sequences",
            "batchtopk": "its features depend on the batch until save_inference_model fixes them",
        }.items():
            if word in kind:
                raise CredmechError(f"The feature tools cannot use a {kind} SAE: {reason}.")
        if sae.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
            raise CredmechError(
                f"This SAE was trained with {sae.cfg.normalize_activations}, and that scaling is "
                "not in its weights, so its features on raw activations would be off. Fold it in "
                "with its fold_activation_norm_scaling_factor or fold_activation_whitening."
            )
        processing, hook = metadata.model_from_pretrained_kwargs or {}, metadata.hook_name or ""
        for option, sites in _SITES_CHANGED_BY.items():
            if processing.get(option) and re.search(sites, hook):
                raise CredmechError(
                    f"This SAE was trained on a model that TransformerLens had changed with "
                    f"{option}, where {hook} has other values than in the model itself. Its "
                    "features would be off. If that option does nothing to this model, take it "
                    "out of sae.cfg.metadata.model_from_pretrained_kwargs."
                )
        # With this option, TransformerLens's residual stream has each token's mean subtracted.
        self._centred = bool(
            processing.get("center_writing_weights")
            and re.search("resid|_out$|hook_embed|hook_result", hook)
        )
        self.module: str | None = metadata.credmech_module
        self.needs_bos = bool(metadata.prepend_bos) and not hook.startswith(VISION)
        self._copies: dict[torch.device | None, Coder | None] = {}

    def on(self, device: str | torch.device | None) -> "Coder":
        """A coder that works on that device, by default a GPU. The user's SAE is never moved."""
        if device is None:
            return self.on_gpu_if_room(None)
        if (device := usable_device(device)) == self.device:
            return self
        if not self.is_stock:
            raise CredmechError(
                f"This SAE has your own hooks, classes or activation, so it cannot be copied to "
                f"{device}. Move it with sae.to({str(device)!r})."
            )
        return Coder(copy_sae(type(self.sae), self.sae.cfg, self.sae.state_dict(), device))

    def on_gpu_if_room(self, gpu: torch.device | None) -> "Coder":
        """This coder, or its copy on the GPU if it can be copied and `working_device` agrees."""
        if gpu not in self._copies:
            n_bytes = sum(weight.nbytes for weight in self.sae.parameters())
            n_bytes += _MATRICES_AT_ONCE * ROWS_AT_ONCE * self.d_sae * torch.float32.itemsize
            device = working_device(self.sae.W_dec, n_bytes, gpu) if self.is_stock else self.device
            self._copies[gpu] = None if device == self.device else self.on(device)
        return self._copies[gpu] or self

    @property
    def device(self) -> torch.device:
        return self.sae.W_dec.device

    @cached_property
    def is_stock(self) -> bool:
        """Whether its config and weights say all about the SAE, so that it can be copied."""
        return is_stock(self.sae)

    @cached_property
    def _is_sparse(self) -> bool:
        from sae_lens import TopKSAE

        sae, cfg = self.sae, self.sae.cfg
        return (
            type(sae) is TopKSAE
            and cfg.k < self.d_sae
            and cfg.normalize_activations == "none"
            and not cfg.rescale_acts_by_decoder_norm
            and sae.W_dec.dtype == torch.float32
            and has_embedding_bag(self.device)
            and self.is_stock
        )

    @property
    def site(self) -> str | None:
        """The SAE's site under its TransformerLens name, if the metadata tells."""
        name = self.metadata.hook_name
        if name is None or self.metadata.hook_head_index is not None:
            return None
        for pattern, kind in _HOOK_NAME_ALIASES.items():
            if match := re.fullmatch(pattern, name):
                return Site(kind, int(match[1])).name
        return name if Site.is_name(name) else None

    @property
    def origin(self) -> Origin | None:
        """The SAE's model: by weights if it was trained here, otherwise by name."""
        from transformer_lens.supported_models import get_official_model_name

        if self.metadata.credmech_origin:
            return Origin.from_dict(self.metadata.credmech_origin)
        name = self.metadata.model_name
        with contextlib.suppress(ValueError):
            name = name and get_official_model_name(name)
        return Origin(name) if name else None

    def require_site(self) -> str:
        """The site, or an error that says how to give one."""
        if self.metadata.hook_head_index is not None:
            raise CredmechError("This SAE reads a single head, and edits act on whole sites.")
        if self.site is None:
            raise CredmechError(
                f"This SAE's hook_name, {self.metadata.hook_name!r}, is not a site's name. "
                "Give it one with bind_sae(sae, model, site)."
            )
        return self.site

    def require_feature(self, feature: int) -> int:
        """The feature's index, or an error if it is out of range."""
        return as_index(feature, "A feature", self.d_sae, from_end=False)

    def require_features(self, features: Indices) -> list[int]:
        """The indices of one or more distinct features."""
        return as_indices(features, "features", self.d_sae, from_end=False)

    def rows(self, x: ActivationData, groups: ArrayLike | None = None) -> SiteRows:
        """The rows of `x` at this SAE's site, checked for its model, width and BOS."""
        rows = self.model_rows(x, groups)
        if self.module and rows.origin:
            raise CredmechError(
                f"This SAE was trained on the output of a block's {self.module}, which in some "
                f"models is not {self.site}. Call bind_sae(sae, model) first, which checks that."
            )
        if self.needs_bos and rows.bos is False:
            raise CredmechError(
                "This SAE was trained on text that begins with a BOS token, and these activations "
                "are of text with none. Put model.tokenizer.bos_token before each text."
            )
        return rows

    def with_bos(self, model: Model, prompts: list[Prompt]) -> list[Prompt]:
        """The prompts, with a BOS before raw text that lacks one if the SAE was trained so."""
        if not self.needs_bos:
            return prompts
        bos, outline = model.tokenizer.bos_token, model.prompt_encoder.outline
        return [
            replace(prompt, text=bos + prompt.text) if outline(prompt, n).bos is False else prompt
            for n, prompt in enumerate(prompts)
        ]

    def model_rows(self, x: ActivationData, groups: ArrayLike | None = None) -> SiteRows:
        """Like `rows`, but checked only for the model and the width."""
        rows = as_rows(x, self.site, groups)
        sae_origin, origin = self.origin, rows.origin
        if rows.width != self.d_in:
            raise CredmechError(
                f"The SAE is for {sae_origin or 'a model'} of width {self.d_in}, and these "
                f"activations are from another: {origin or 'one'} of width {rows.width}."
            )
        if sae_origin and origin and not sae_origin.matches(origin):
            raise CredmechError(
                f"The SAE is for {sae_origin}, and these activations are from another model. "
                f"{sae_origin.contrast(origin)}"
            )
        return rows

    def encode(self, x: Float[Tensor, "n d"]) -> Codes:
        """Feature activations, on the SAE's device."""
        with self._flat_mode():
            return self._encode(x)

    def reconstruct(self, x: Float[Tensor, "n d"]) -> tuple[Float[Tensor, "n d"], Codes]:
        """The reconstruction, on the device of `x`, and the features behind it."""
        with self._flat_mode():
            codes = self._encode(x)
            return self._decode(codes).to(x) + self._offset(x), codes

    def change(self, x: Float[Tensor, "n d"], values: Mapping[int, float]) -> Float[Tensor, "n d"]:
        """The change in the reconstruction when these features are set to these values."""
        with self._flat_mode():
            codes, features = self._encode(x), list(values)
            targets = codes.values.new_tensor(list(values.values()))
            if self._is_sparse:
                return ((targets - codes.select(features).values) @ self.sae.W_dec[features]).to(x)
            # One call decodes both, since an SAE that normalises can decode only once per encode.
            pair = codes.values.repeat(2, 1, 1)
            pair[1, :, features] = targets
            before, after = self.sae.decode(pair).to(x)
        return after - before

    def decoder_lengths(self) -> Float[Tensor, " d_sae"]:
        """The norm of each feature's effective decoder row, on the SAE's device."""
        if getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False):
            return torch.ones(self.d_sae, device=self.device)
        return self.sae.W_dec.detach().float().norm(dim=-1)

    def removal_estimates(
        self, x: Float[Tensor, "n d"], gradient: Float[Tensor, "n d"]
    ) -> tuple[Float[Tensor, "n d_sae"], Float[Tensor, "n d_sae"]]:
        """The first-order effect on a metric of zeroing each feature, and the features."""
        with self._flat_mode():
            codes = self._encode(x)
            leaf = codes.values.detach().requires_grad_()
            with torch.enable_grad():
                decoded = self._decode(codes._replace(values=leaf))
            (slopes,) = torch.autograd.grad(decoded, leaf, gradient.to(decoded))
        return codes._replace(values=-slopes.float() * codes.values.float()).dense(), codes.dense()

    def _encode(self, x: Float[Tensor, "n d"]) -> Codes:
        sae, sae_input = self.sae, (x - self._offset(x)).to(self.sae.W_dec)
        if self._is_sparse:
            return top_k(sae.process_sae_in(sae_input), sae.W_enc, sae.b_enc, sae.cfg.k)
        return Codes.of(sae.encode(sae_input))

    def _decode(self, codes: Codes) -> Float[Tensor, "n d"]:
        if not self._is_sparse:
            return self.sae.decode(codes.values)
        W_dec, b_dec = self.sae.W_dec, self.sae.b_dec
        return (
            embedding_bag(codes.features, W_dec, per_sample_weights=codes.values, mode="sum")
            + b_dec
        )

    def _offset(self, x: Tensor) -> Tensor | float:
        return x.mean(-1, keepdim=True) if self._centred else 0.0

    @contextlib.contextmanager
    def _flat_mode(self) -> Iterator[None]:
        by_head = self.sae.hook_z_reshaping_mode
        if by_head:
            self.sae.turn_off_forward_pass_hook_z_reshaping()
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            if by_head:
                self.sae.turn_on_forward_pass_hook_z_reshaping()
