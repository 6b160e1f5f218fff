"""What learned edits have in common: their prompts as the engine's rows, and the optimiser."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from credmech.arguments import as_real, as_seed, as_whole
from credmech.edits.ops import Op
from credmech.engine import Engine, PlacedEdit, Row, reading_row, with_graph
from credmech.engine.plan.budget import Budget
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import At
from credmech.prompts import Prompt
from credmech.readouts import LogitDiff, Readout
from credmech.readouts.readings import Reading, totals
from credmech.sites import Site
from credmech.store.runs.progress import progress

_LEAST_MEMORY = 2**30


def learned_site(model: Model, site: str | Site) -> Site:
    """The one site that an edit is learned at."""
    if not Site.is_name(site):
        raise CredmechError(
            f"Learn at one site, by its full name such as 'blocks.8.hook_resid_post', not {site!r}."
        )
    (parsed,) = model.sites(site)
    if parsed.spec.is_computed:
        raise CredmechError(f"Nothing can be learned at {parsed.kind}. Use a site such as z.")
    return parsed


@contextmanager
def fitting(model: Model) -> Iterator[Engine]:
    """Hold the model for a whole fit, and remember what its steps share."""
    with (
        model.anatomy.locked(),
        torch.inference_mode(False),
        torch.enable_grad(),
        model.remember(max(_LEAST_MEMORY, Budget.of(model, None).bytes)),
    ):
        yield Engine(model)


class EditedPrompts:
    """Prompts, each with the place where an edit acts on it. Use it within `fitting`."""

    def __init__(self, model: Model, prompts: list[Prompt], role: str, site: Site, at: At) -> None:
        self.model, self.prompts, self.role = model, prompts, role
        self.site, self.at = site, at
        self._key = object()

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> Encoded:
        """Pixels are large, so encoded prompts count towards the scope's bound."""
        memory = self.model.scope.memory
        assert memory is not None
        if remembered := memory.get((self._key, index)):
            return remembered[0]
        prompt = self.model.prompt_encoder.encode(self.prompts[index], index, self.role)
        memory.put((self._key, index), (prompt, prompt.visual))
        return prompt

    def positions(self, prompt: Encoded, n_reply: int = 0) -> Sequence[int]:
        """Where the edit acts on a prompt that is followed by `n_reply` tokens."""
        return prompt.positions_in(self.site, self.at, n_reply)

    def row(self, prompt: Encoded, reading: Reading, op: Op) -> Row:
        """One of a readout's sequences under `op`, whose tensors its value has a gradient for."""
        positions = self.positions(prompt, len(reading.reply))
        edits = [PlacedEdit(self.site, positions, op)] if positions else []
        return with_graph(reading_row(prompt, reading, edits))


@dataclass(frozen=True)
class Example:
    """One prompt under one edit: a row for each of its readings."""

    readings: Sequence[Reading]
    rows: Sequence[Row]


def run_examples(engine: Engine, examples: Sequence[Example]) -> list[list[Tensor]]:
    """The values of each example's rows."""
    outcomes = iter(engine.run([row for example in examples for row in example.rows]))
    return [[o.value for o in islice(outcomes, len(example.rows))] for example in examples]


def scores_of(engine: Engine, examples: Sequence[Example]) -> Float[Tensor, " example"]:
    """The readout of each example."""
    pairs = zip(examples, run_examples(engine, examples), strict=True)
    return torch.stack([totals(example.readings, values)[0] for example, values in pairs])


def loss_of(readout: Readout, scores: Float[Tensor, " example"]) -> Float[Tensor, " example"]:
    """A difference of logits has no upper end, so it goes through a log-sigmoid."""
    return -functional.logsigmoid(scores) if isinstance(readout, LogitDiff) else -scores


def orthonormal(vectors: Float[Tensor, "rank d"]) -> Float[Tensor, "rank d"]:
    """Gram-Schmidt. QR alone could flip a row's sign from one step to the next."""
    basis, triangle = torch.linalg.qr(vectors.T)
    return (basis * triangle.diagonal().sign()).T


def random_basis(rank: int, width: int, generator: torch.Generator) -> Float[Tensor, "rank d"]:
    """Orthonormal rows, of a subspace that is drawn uniformly."""
    if rank > width:
        raise CredmechError(f"rank is {rank}, and this site has only {width} dimensions.")
    return orthonormal(torch.randn(rank, width, generator=generator)).contiguous()


class Schedule:
    """Adam over shuffled batches. `generator` makes all of a fit's random draws."""

    def __init__(self, epochs: int, batch_size: int, learning_rate: float, seed: int) -> None:
        self.epochs = as_whole(epochs, "epochs", 1)
        self.batch_size = as_whole(batch_size, "batch_size", 1)
        self.learning_rate = as_real(learning_rate, "learning_rate", 0, exclusive=True)
        self.generator = torch.Generator().manual_seed(as_seed(seed))

    def shuffled(self, indices: Sequence[int]) -> list[int]:
        """The indices in a random order."""
        order = torch.randperm(len(indices), generator=self.generator)
        return [indices[place] for place in order.tolist()]

    def batches(self, indices: Sequence[int]) -> list[Sequence[int]]:
        """The indices, a batch at a time."""
        starts = range(0, len(indices), self.batch_size)
        return [indices[start : start + self.batch_size] for start in starts]

    def minimise(
        self,
        losses_of: Callable[[Sequence[int]], Float[Tensor, " term"]],
        parameters: Sequence[Tensor],
        indices: Sequence[int],
    ) -> Float[Tensor, "epoch term"]:
        """Lower the sum of a batch's mean losses. Returns their means in each epoch."""
        optimiser, history = torch.optim.Adam(parameters, self.learning_rate), []
        with progress("learning", self.epochs, "epochs") as bar:
            for _ in range(self.epochs):
                by_batch = []
                for batch in self.batches(self.shuffled(indices)):
                    losses = losses_of(batch)
                    _set_gradients(losses.sum(), parameters)
                    optimiser.step()
                    by_batch.append(losses.detach() * len(batch))
                if not any(state["exp_avg_sq"].any() for state in optimiser.state.values()):
                    raise CredmechError(
                        "The gradient is 0 for every prompt, so nothing can be learned here. A "
                        "late edit of an earlier token cannot reach the answer, and an interchange "
                        "needs donors that differ from their recipients by then."
                    )
                history.append(torch.stack(by_batch).sum(0) / len(indices))
                bar.advance(1)
        return torch.stack(history)


def _set_gradients(loss: Float[Tensor, ""], parameters: Sequence[Tensor]) -> None:
    if not loss.requires_grad:
        raise CredmechError("Learning needs a readout that torch can differentiate.")
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if not gradient.isfinite().all():
            raise CredmechError(
                "The gradient is NaN or infinite. Lower learning_rate, or leave float16."
            )
        parameter.grad = gradient
