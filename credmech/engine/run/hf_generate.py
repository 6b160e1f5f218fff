"""Generate one reply in transformers' own `generate`, with our edits and our choice of tokens.

The user's hooks then see exactly what they see there: the prompt once, and then each new token.
It also serves models whose state only transformers knows how to carry from token to token.
"""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformers import GenerationConfig

from credmech.engine.hooks.encoder import edits_of, encoder_hooks
from credmech.engine.hooks.pass_hooks import PassHooks
from credmech.engine.layout import Layout
from credmech.engine.rows import Row, RowOutcome
from credmech.engine.run.decode import ReplyInProgress, choose_next
from credmech.engine.run.forward import Forward, ModelError, in_the_model
from credmech.engine.shortcuts import Shortcut, ShortcutError, Use
from credmech.model.head import read_in_fp32
from credmech.model.hooks.products import use_onednn
from credmech.model.hooks.torch_hooks import on_call, override
from credmech.model.inputs import batch


def generate_alone(forward: Forward, row: Row, *, is_shortcut: bool) -> RowOutcome:
    """A row's reply.

    Under the user's code the KV cache is part of what was asked for, and no shortcut: it is not
    compared with whole passes, and is not given up when that code raises an error.
    """
    reply = ReplyInProgress(row, RowOutcome(len(row.ids)))
    try:
        _generate(forward, reply, is_shortcut)
    except ModelError as error:
        raise ShortcutError(str(error), {Shortcut.KV_CACHE}, [len(row.ids)]) from error.__cause__
    except (IndexError, RuntimeError) as error:  # As from a shape that fits only the prompt.
        if reply.tokens:
            error.add_note(
                "In a reply, a hook sees the prompt once and then one token at a time. With "
                "reuse=False it sees the whole sequence for each token."
            )
        raise
    if is_shortcut and len(reply.tokens) > 1:
        reply.outcome.uses.add(Use(Shortcut.KV_CACHE, "generate"))
    reply.finish()
    return reply.outcome


def _generate(forward: Forward, reply: ReplyInProgress, is_shortcut: bool) -> None:
    anatomy, prompt = forward.model.anatomy, reply.row.prompt
    steps = _Steps(forward, reply)
    settings = GenerationConfig(max_new_tokens=reply.decoding.max_new_tokens, use_cache=True)
    inputs = batch.on_device(forward.first_inputs(steps.layout(len(prompt.ids))), anatomy)
    with ExitStack() as stack:
        stack.enter_context(steps.stack)
        if edits_of(prompt) and not forward.images:
            encoder_hooks(prompt, (), anatomy.device).attach(stack, anatomy)
        read_in_fp32(stack, anatomy.head)
        on_call(stack, anatomy.core, steps.attach_edits)
        stack.enter_context(anatomy.core.register_forward_hook(steps.force_token))
        # What `settings` leaves open would come from the checkpoint, such as a repetition penalty.
        for owner in (anatomy.core, anatomy.hf):  # A PEFT wrapper hands its own down.
            override(stack, owner, "generation_config", settings)
        override(stack, anatomy.model_lock, "in_pass", True)
        with in_the_model(steps.hooks) if is_shortcut else nullcontext():
            anatomy.hf.generate(**inputs, stopping_criteria=[steps.is_done])


class _Steps:
    """What happens before and after each call that `generate` makes of the model.

    `stack` and `hooks` hold the edits of the call under way.
    """

    def __init__(self, forward: Forward, reply: ReplyInProgress) -> None:
        self.forward, self.reply = forward, reply
        self.stack = ExitStack()
        self.hooks: list[PassHooks] = []

    def layout(self, n_tokens: int) -> Layout:
        layout = self.forward.lay_out([[self.reply.segment(n_tokens)]], keeps_kv=True)
        if n_cached := layout.segments[0].begin:
            layout.cached = torch.ones(1, n_cached, dtype=torch.long)
        return layout

    def attach_edits(self, module: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
        anatomy, layout = self.forward.model.anatomy, self.layout(inputs["input_ids"].shape[1])
        self.hooks[:] = [PassHooks(layout, (), with_gradients=False)]
        self.hooks[0].attach(self.stack, anatomy)
        use_onednn(self.stack, anatomy.blocks, layout.width)
        if "logits_to_keep" in inputs and layout.width > 1:
            # Given a count, Gemma 4's upper blocks would run only the prompt's last token.
            return args, inputs | {"logits_to_keep": torch.tensor([-1])}
        return None

    def force_token(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Choose the next token, and give `generate` logits that allow no other."""
        self.stack.close()
        self.hooks[0].require_fired(None)
        self.hooks[0].watches.store()
        logits = output.logits[:, -1].float()
        # On Apple's GPU, `generate` may take one more step before it heeds `is_done`.
        if not self.reply.tokens or self.reply.is_unfinished:
            choose_next(logits, [self.reply])
        forced = torch.full_like(logits, -torch.inf)
        forced[0, self.reply.tokens[-1]] = 0
        return replace(output, logits=forced[:, None])

    def is_done(self, ids: Int[Tensor, "1 position"], scores: Any) -> Bool[Tensor, "1"]:
        return torch.tensor([not self.reply.is_unfinished], device=ids.device)
