"""Fold affine maps into copies of a model's weights.

After a linear layer y = xWᵀ + b, the map y ↦ yA + c makes it x(WᵀA) + (bA + c). Before one, the
map x ↦ xA + c makes it x(AWᵀ) + (cWᵀ + b). A constant that is added to the stream itself goes to
the branch that was added last.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from credmech.engine.placing.everywhere import stream_inputs
from credmech.exporting.affine import AffineMap, cannot_hold
from credmech.exporting.writers import Writer, Writers
from credmech.model.core import Model
from credmech.model.sites.branches import is_linear
from credmech.sites import Site


@dataclass(frozen=True)
class Fold:
    """The maps that one module takes in: `before` it, and `after` its output times `scale`.

    Without a `path`, `after` acts on what enters the stream just before a block.
    """

    site: Site
    path: str | None
    writers: list[Writer]
    before: AffineMap | None = None
    after: AffineMap | None = None
    scale: float = 1.0


def plan_folds(model: Model, maps: Mapping[Site, AffineMap]) -> list[Fold]:
    """Where each map goes, or an error."""
    writers, tower = Writers(model), model.anatomy.decoder_tower
    folds: dict[str, Fold] = {}
    before_blocks = []
    for site, affine in maps.items():
        if site.kind in ("z", "post"):
            if not is_linear(module := tower.module(site.kind, site.layer)):
                raise cannot_hold(f"an edit at {site}", "no plain linear layer reads it")
            path = writers.paths[module]
            folds[path] = Fold(site, path, [], before=affine)
        elif site.kind == "resid_pre" and (
            site.layer == 0 or _only_changes_added(model, site, maps)
        ):
            before_blocks.append(site)
        else:
            branch = writers.branch(_host(model, site, affine))
            fold = folds.get(branch.path, Fold(site, branch.path, []))
            after = replace(affine, steps=(fold.after.steps if fold.after else ()) + affine.steps)
            folds[branch.path] = replace(
                fold, site=site, writers=branch.writers, after=after, scale=branch.scale
            )
    inputs = [Fold(s, None, writers.before_block(s), after=maps[s]) for s in before_blocks]
    return [*inputs, *folds.values()]


def _only_changes_added(model: Model, site: Site, maps: Mapping[Site, AffineMap]) -> bool:
    """Whether a block's input is ablated just as all before it, so that only new features move.

    The stream then holds none of the direction. So the ablation acts only on the embeddings or
    image features that enter there, and the weights that make those can take it.
    """
    steps = maps[site].steps
    if not all(op.ablates for op in steps) or maps[site].offset.any():
        return False
    inputs = stream_inputs(model)
    earlier = [other for other in inputs if other.order <= site.order]
    edited = [other for other in maps if other.order <= site.order and other.spec.in_stream]
    return site in inputs and edited == earlier and all(maps[s].steps == steps for s in earlier)


def _host(model: Model, site: Site, affine: AffineMap) -> Site:
    """The branch whose output can take the map at a site."""
    if site.kind in ("attn_out", "mlp_out"):
        return site
    if not site.spec.in_stream:
        reason = "save_model writes edits at z, post, attn_out, mlp_out and in the stream"
        raise cannot_hold(f"an edit at {site}", reason)
    layer = site.layer - (site.kind == "resid_pre")
    if site.kind != "resid_mid" and not model.anatomy.decoder_tower.flows[layer].is_sum:
        raise cannot_hold(f"an edit at {site}", f"block {layer} is no plain sum of two branches")
    if not affine.is_shift:
        raise cannot_hold(
            f"this edit at {site}",
            "the stream passes by every matrix, so weights can only add to it. They can hold "
            "ablate(..., everywhere=True), and edits at attn_out and mlp_out",
        )
    return Site("attn_out" if site.kind == "resid_mid" else "mlp_out", layer)


class EditedWeights:
    """A model's weights on the CPU and a copy of its config, into which maps are folded.

    Tensors are replaced and never written to, so those that stay may be the model's own.
    """

    def __init__(self, hf: Any) -> None:
        self._hf, self.config = hf, deepcopy(hf.config)
        state = hf.state_dict(keep_vars=True)
        on_cpu = {id(tensor): tensor.detach().cpu() for tensor in state.values()}
        self.state: dict[str, Tensor] = {name: on_cpu[id(t)] for name, t in state.items()}

    def fold(self, fold: Fold) -> None:
        """Take in one module's maps, in fp32, and round each tensor once."""
        changed = self._before(fold, fold.before) if fold.before else {}
        if fold.after:
            changed |= self._after(fold, fold.after, changed)
        for name, tensor in changed.items():
            self.state[name] = tensor.to(self.state[name].dtype).contiguous()
            if not self.state[name].isfinite().all():
                raise cannot_hold(f"the edit at {fold.site}", f"{name} would not be finite")

    def as_model(self) -> Any:
        """A transformers model that has these weights, good only for `save_pretrained`."""
        ends = self._hf.get_input_embeddings(), self._hf.get_output_embeddings()
        names = [f"{path}.weight" for path, module in self._hf.named_modules() if module in ends]
        if len({id(self.state[name]) for name in names}) > 1:
            _untie(self.config)
        model = _skeleton(self._hf, self.config)
        model.load_state_dict(self.state, strict=False, assign=True)
        model.generation_config = deepcopy(self._hf.generation_config)
        return model

    def _before(self, fold: Fold, affine: AffineMap) -> dict[str, Tensor]:
        weight, bias = f"{fold.path}.weight", f"{fold.path}.bias"
        is_conv1d = not isinstance(self._hf.get_submodule(fold.path), nn.Linear)
        matrix = self.state[weight].float().T if is_conv1d else self.state[weight].float()
        new_matrix = affine.transposed(matrix)
        changed = {weight: new_matrix.T if is_conv1d else new_matrix}
        if affine.offset.any():
            self._require_bias(bias, fold.site)
            changed[bias] = self.state[bias].float() + matrix @ affine.offset
        return changed

    def _after(
        self, fold: Fold, affine: AffineMap, changed: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        offset, result = affine.offset, {}
        if offset.any() and not any(writer.gain for writer in fold.writers):
            raise cannot_hold(f"the edit at {fold.site}", "no bias there acts on all tokens alike")
        for writer in fold.writers:
            shift = offset / writer.gain if writer.gain and offset.any() else None
            if shift is not None:
                self._require_bias(writer.name, fold.site)
            if writer.name in self.state and (shift is not None or not affine.is_shift):
                tensor = changed.get(writer.name, self.state[writer.name])
                rows = affine.linear(tensor.movedim(writer.axis, -1))
                result[writer.name] = (rows if shift is None else rows + shift).movedim(
                    -1, writer.axis
                )
        return result

    def _require_bias(self, name: str, site: Site) -> None:
        """If the model lacks a bias, set the config's switch for it, such as Llama's `mlp_bias`."""
        if name in self.state:
            return
        config = self.config.get_text_config()
        for switch in [key for key, on in vars(config).items() if "bias" in key and on is False]:
            setattr(config, switch, True)
            if name in (wanted := _skeleton(self._hf, self.config).state_dict()):
                for new in wanted.keys() - self.state.keys():
                    self.state[new] = torch.zeros_like(
                        wanted[new], dtype=self._hf.dtype, device="cpu"
                    )
                return
            setattr(config, switch, False)
        reason = f"it adds a constant, and this architecture has no bias {name}"
        raise cannot_hold(f"the edit at {site}", reason)


def _skeleton(hf: Any, config: Any) -> Any:
    with torch.device("meta"):
        return type(hf)(deepcopy(config))


def _untie(config: Any) -> None:
    """vLLM and transformers do not read this from the same level of a VLM's config."""
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False
