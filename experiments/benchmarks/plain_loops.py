"""Each primitive as a batched loop of plain transformers, for a model laid out as Llama is.

They are written as an expert would: no gradients unless needed, no KV cache in a score, logits only
where they are read, and batches of a size that suits the device. Prompts have equal lengths.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from credmech.model.hooks.products import onednn_linear, takes_onednn


class Loops:
    """Every method takes a batch of token ids, and gives a result for each of its prompts."""

    def __init__(self, hf: Any, answers: list[int], layers: list[int]) -> None:
        self.hf, self.answers, self.layers = hf, answers, layers
        self.blocks = hf.model.layers
        self._head_weight = hf.lm_head.weight.float()

    @contextmanager
    def head_in_fp32(self) -> Iterator[None]:
        """As in credmech, since bf16 logits near 20 move in steps of 0.125, and by its kernel."""

        def forward(state: Tensor) -> Tensor:
            state, weight = state.float(), self._head_weight
            return onednn_linear(state, weight) if takes_onednn(state, weight) else state @ weight.T

        self.hf.lm_head.forward = forward
        try:
            yield
        finally:
            del self.hf.lm_head.forward

    def score(self, ids: Tensor) -> Tensor:
        return self._margin(self._last_logits(ids))

    def token_loss(self, ids: Tensor) -> Tensor:
        logits = self.hf(input_ids=ids, use_cache=False).logits[:, :-1].float()
        return -logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

    def cache(self, ids: Tensor) -> Tensor:
        return self._outputs(ids, self.blocks).float()

    def attention(self, ids: Tensor) -> Tensor:
        """The last query's pattern, from the projections of a pass with the usual kernel."""
        seen: dict[Any, Any] = {}
        rows = []

        def attend(module: Any, args: Any, kwargs: Any, output: Any) -> None:
            q, k = (
                seen[projection].unflatten(-1, (-1, module.head_dim)).transpose(1, 2)
                for projection in (module.q_proj, module.k_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, *kwargs["position_embeddings"])
            grouped = q[:, :, -1].unflatten(1, (k.shape[1], -1)).float()
            rows.append((grouped @ k.float().mT * module.scaling).softmax(-1).flatten(1, 2))

        with ExitStack() as stack:
            for attention in (block.self_attn for block in self.blocks):
                stack.enter_context(attention.register_forward_hook(attend, with_kwargs=True))
                for projection in (attention.q_proj, attention.k_proj):
                    hook = projection.register_forward_hook
                    stack.enter_context(hook(lambda m, _, out: seen.update({m: out})))
            self.blocks_only(ids)
        return torch.stack(rows, 1)

    def logit_lens(self, ids: Tensor) -> Tensor:
        """With the answers' log-probabilities, which a lens's table needs for their mass."""
        logits = self.hf.lm_head(self.hf.model.norm(self._outputs(ids, self.blocks)))
        return self._margin(logits.log_softmax(-1))

    def direct_effects(self, ids: Tensor) -> Tensor:
        """Of each MLP, through the final norm with its divisor held."""
        outputs = self._outputs(ids, [*(block.mlp for block in self.blocks), self.blocks[-1]])
        right, wrong = self.hf.lm_head.weight[self.answers].float()
        norm, final = self.hf.model.norm, outputs[:, -1:].float()
        divisor = (final.square().mean(-1) + norm.variance_epsilon).sqrt()
        return outputs[:, :-1].float() @ ((right - wrong) * norm.weight) / divisor

    def sweep(self, ids: Tensor, vector: Tensor) -> Tensor:
        """Unedited, and steered at the last token of each of `layers`."""
        steered = [self._edited(ids, self.blocks[n], lambda h: h + vector) for n in self.layers]
        return torch.stack([self.score(ids), *steered], 1)

    def knock_out(self, ids: Tensor) -> Tensor:
        zeroed = [self._edited(ids, self.blocks[n].mlp, torch.zeros_like) for n in self.layers]
        return torch.stack(zeroed, 1) - self.score(ids)[:, None]

    def patch(self, ids: Tensor, donors: Tensor) -> Tensor:
        blocks = [self.blocks[layer] for layer in self.layers]
        states = self._outputs(donors, blocks, self.score).unbind(1)
        pairs = zip(blocks, states, strict=True)
        patched = [self._edited(ids, block, lambda _, new=new: new) for block, new in pairs]
        return torch.stack(patched, 1) - self.score(ids)[:, None]

    def patch_by_gradient(self, ids: Tensor, donors: Tensor) -> Tensor:
        blocks, streams = [self.blocks[layer] for layer in self.layers], []
        states = self._outputs(donors, blocks, self.score)
        with ExitStack() as stack, torch.enable_grad():
            for block in blocks:
                hook = block.register_forward_hook
                stack.enter_context(hook(lambda _, __, h: streams.append(h.requires_grad_())))
            gradients = torch.autograd.grad(self.score(ids).sum(), streams)
        old, slopes = (torch.stack([x[:, -1] for x in xs], 1) for xs in (streams, gradients))
        return ((states.float() - old.float()) * slopes).sum(-1)

    def generate(self, ids: Tensor, n_tokens: int) -> Tensor:
        options = {"max_new_tokens": n_tokens, "do_sample": False, "pad_token_id": 0}
        return self.hf.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, -n_tokens:]

    def blocks_only(self, ids: Tensor, **options: Any) -> Tensor:
        """A pass with no head: the least that any primitive needs."""
        return self.hf.model(input_ids=ids, use_cache=False, **options).last_hidden_state[:, -1]

    def steps_only(self, ids: Tensor, n_tokens: int) -> Tensor:
        """The passes of a greedy reply, with nothing around them."""
        cache = None
        for _ in range(n_tokens):
            output = self.hf(input_ids=ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values
        return ids

    def _last_logits(self, ids: Tensor) -> Tensor:
        return self.hf(input_ids=ids, use_cache=False, logits_to_keep=1).logits[:, 0]

    def _margin(self, logits: Tensor) -> Tensor:
        return logits[..., self.answers[0]].float() - logits[..., self.answers[1]].float()

    def _outputs(self, ids: Tensor, modules: Any, run: Any = None) -> Tensor:
        """The modules' outputs at the last token, as `[prompt, module, d]`."""
        outputs: dict[Any, Tensor] = {}
        with ExitStack() as stack:
            for module in modules:
                hook = module.register_forward_hook
                stack.enter_context(hook(lambda m, _, h: outputs.update({m: h[:, -1].clone()})))
            (run or self.blocks_only)(ids)
        return torch.stack([outputs[module] for module in modules], 1)

    def _edited(self, ids: Tensor, module: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
        def hook(module: Any, args: Any, output: Tensor) -> None:
            output[:, -1] = change(output[:, -1])

        with module.register_forward_hook(hook):
            return self.score(ids)
