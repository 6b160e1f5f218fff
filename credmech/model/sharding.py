"""Run a model that transformers has sharded over processes, with whole activations in each.

transformers' plans leave a process its own share of the heads and neurons, between a `colwise`
layer and a `rowwise` one. While the model is locked, those layers take the styles that it uses for
OLMo's q/k norms: the first gathers its output, and the second splits its input. The weights stay
sharded, and every site, hook, gradient and KV cache is the whole model's.

That holds only if all processes feed the same numbers, so each pass compares a checksum of them.
"""

import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.head import read_in_fp32
from credmech.model.hooks.opaque import has_replaced_forward
from credmech.model.hooks.torch_hooks import Stop, first_input, override
from credmech.model.hooks.walk import all_weights
from credmech.store import processes

_COLUMNS = ("colwise", "colwise_gather_output", "colwise_rep")
_ROWS = ("rowwise", "rowwise_split_input", "rowwise_rep")
_EMBEDDINGS = ("embedding_rowwise", "embedding_colwise")
_EXPERTS = ("moe_tp_experts", "ep_dispatch_experts")
_UNSHARDED = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")
"""These at most add up the processes' gradients, which are now whole already."""
_INSTEAD = 'Load it in one process with device_map="auto".'


class Shards:
    """The forwards that make a sharded model's activations whole, and keep its processes in step.

    Attributes:
        last_sketch: The model's sample of weights, for a process that works alone.
    """

    def __init__(self, hf: Any, head: nn.Module) -> None:
        processes.share_a_model()
        _share_random_state(hf.device)
        self.last_sketch: dict[str, tuple[float, ...]] = {}
        self._checksums: list[Tensor] = []
        # A partial, unlike a function, leaves the model's `details` those of the unsharded one.
        own = MethodType(type(hf).forward, hf)
        self._forwards: dict[nn.Module, Any] = {hf: update_wrapper(partial(self._pass, own), own)}
        for _, module, style in _styles(hf):
            if style in _UNSHARDED:
                self._forwards[module] = partial(type(module).forward, module)
            elif style in _COLUMNS + _ROWS:
                forward = _whole_linear(module, style in _COLUMNS, module is head)
                self._forwards[module] = partial(self._layer, forward)
            elif style is not None:
                self._forwards[module] = partial(self._layer, module.forward)

    def make_whole(self, stack: ExitStack) -> None:
        """Use these forwards until `stack` closes."""
        for module, forward in self._forwards.items():
            if has_replaced_forward(module):
                raise CredmechError(
                    f"The forward of the sharded {type(module).__name__} was replaced, so its "
                    "activations cannot be gathered. Use a torch hook or model.hooks."
                )
            override(stack, module, "forward", forward)

    def _layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._checksums.append(_checksum(first_input(args, kwargs)))
        return forward(*args, **kwargs)

    def _pass(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        shapes = {name: [*v.shape] for name, v in sorted(kwargs.items()) if isinstance(v, Tensor)}
        processes.require_in_step(f"a pass on {shapes}")
        self._checksums.clear()
        try:
            output = forward(*args, **kwargs)
        except Stop:
            _require_same("activations", self._checksums)
            raise
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise CredmechError(
                "The model's own code, or a hook, uses a sharded weight outside its layer, as "
                "Gemma 4 does its embedding. Give that layer, and any tied to it, the style "
                '"replicate" in tp_plan.'
            ) from error
        _require_same("activations", self._checksums)
        if (logits := output.logits).requires_grad:
            logits.register_hook(lambda gradient: _require_same("gradients", [_checksum(gradient)]))
        return output


def is_shard(weight: Tensor) -> bool:
    """Whether a tensor is a `DTensor`. That class takes a second to import."""
    return type(weight) is not nn.Parameter and hasattr(type(weight), "device_mesh")


def is_sharded(hf: nn.Module) -> bool:
    """Whether transformers has spread a model over processes."""
    return getattr(hf, "is_distributed_loading_by_transformers", False)


def require_gatherable(hf: Any) -> None:
    """Raise if the model is sharded in a way that would leave a process with partial values."""
    if not is_sharded(hf):
        if any(map(is_shard, all_weights(hf))):
            raise CredmechError(
                "The model's weights are sharded, but not by transformers' tensor parallelism. "
                'Load it with distributed_config={"tp_plan": "auto"}.'
            )
        return
    config = hf.config.distributed_config
    unsupported = {
        "FSDP or pipeline parallelism": config.dp_size > 1 or config.pp_size > 1,
        "quantised weights": getattr(hf, "quantization_method", None),
        "adapters that are not merged": getattr(hf, "peft_config", None),
    }
    for what, is_used in unsupported.items():
        if is_used:
            raise CredmechError(f"A sharded model cannot be used with {what}. {_INSTEAD}")
    for path, module, style in _styles(hf):
        if style in _COLUMNS + _ROWS and type(module) is nn.Linear and is_shard(module.weight):
            continue
        if style not in (*_EMBEDDINGS, *_EXPERTS, *_UNSHARDED):
            how = f"in the style {style!r}" if style else "outside any layer of the plan"
            raise CredmechError(
                f"{path} ({type(module).__name__}) is sharded {how}, so its heads or neurons "
                f"cannot be gathered. {_INSTEAD}"
            )


def take(weight: Any, index: tuple[Tensor, ...]) -> Tensor:
    """`weight[index]` of a sharded weight, with a tensor for each axis. Only those are sent."""
    from torch.distributed.tensor import DTensor, Partial, distribute_tensor

    mesh, (placement,), local = weight.device_mesh, weight.placements, weight.to_local().detach()
    if placement.is_replicate():
        return local[index]
    axis = placement.dim % weight.ndim
    shape = [size if n == axis else 1 for n, size in enumerate(weight.shape)]
    numbers = torch.arange(weight.shape[axis]).view(shape)
    held = distribute_tensor(numbers, mesh, [placement], src_data_rank=None).to_local().flatten()
    places = torch.full([weight.shape[axis]], -1).index_put((held.cpu(),), torch.arange(len(held)))
    here = places[index[axis]]
    values = local[(*index[:axis], here, *index[axis + 1 :])].where(here.to(local.device) >= 0, 0)
    return DTensor.from_local(values, mesh, [Partial()]).full_tensor()


def _styles(hf: Any) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each module that transformers has sharded or wrapped, with its path and style."""
    plan = hf.tp_plan | (hf.ep_plan if hf.config.distributed_config.ep_size > 1 else {})
    for path, module in hf.named_modules():
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))
        if style and "forward" in vars(module):
            yield path, module, style
        elif any(map(is_shard, module.parameters(recurse=False))):
            yield path, module, None


def _whole_linear(linear: Any, by_columns: bool, is_head: bool) -> Callable[..., Tensor]:
    """The forward of a sharded layer whose input and output are both whole."""
    from torch.distributed.tensor import Replicate
    from transformers.distributed.tensor_parallel import ColwiseParallel, RowwiseParallel

    kind = ColwiseParallel if by_columns else RowwiseParallel
    style: Any = kind(input_layouts=Replicate(), output_layouts=Replicate())
    with ExitStack() as stack:
        override(stack, linear, "forward", MethodType(nn.Linear.forward, linear))
        if is_head and by_columns:
            style.should_use_local_tensors = lambda module: True
            read_in_fp32(stack, linear)
        return style.install_forward(linear, linear.weight.device_mesh).forward


def _checksum(values: Tensor) -> Tensor:
    """The sum of a tensor's 16-bit words, each times its column's number and its row's."""
    words = values.detach().contiguous().view(torch.int16)
    columns = torch.arange(1, words.shape[-1] + 1, dtype=torch.int32, device=words.device)
    rows = (words * columns).sum(-1, dtype=torch.int32).flatten()
    return (rows * torch.arange(1, len(rows) + 1, device=rows.device)).sum()


def _require_same(what: str, checksums: list[Tensor]) -> None:
    total = int(torch.stack(checksums).sum()) if checksums else 0
    processes.require_in_step(f"{what} with the checksum {total}")


def _share_random_state(device: torch.device) -> None:
    """Give all processes the first one's generators, so that they draw the same numbers."""
    backend = torch.get_device_module(device) if device.type != "cpu" else None
    on_device = backend.get_rng_state(device) if backend else None
    states = random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device
    python, numpy, on_cpu, on_device = processes.gather("loading a sharded model", states)[0]
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(on_cpu)
    if backend:
        backend.set_rng_state(on_device, device)
