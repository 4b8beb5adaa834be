"""Teaching exits to agree with their encoder, whose weights do not change. It needs no labels."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autorel.console import progress
from autorel.models.encoding import SLAB, PairEncoder, Tokens
from autorel.models.exits import Exit
from autorel.models.pretrained import has_bf16
from autorel.scoring.cpu import feed, open_session, usable_cores
from autorel.scoring.exit_export import with_hidden_states
from autorel.training.pairings import Pair

BATCH_SIZE = 32
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.05
WARMUP = 0.05
ERROR_WEIGHT = 0.1
"""The weight in the loss of an exit's estimate of its own error."""
BATCHES_AHEAD = 4
REPEAT_AFTER = 8
"""How many batches later the exits see a batch again. That teaches about as much as a second pass of the encoder."""


def default_tokens() -> int:
    """How many tokens teach the exits, in a few minutes on two cores. A CPU without bf16 is much slower."""
    return 3_000_000 if has_bf16(torch.device("cpu")) else 1_500_000


def tokenise(stream: Iterator[Pair], encoder: PairEncoder, max_pairs: int, max_tokens: float) -> Tokens:
    """Pairs from the start of a stream, until either limit is reached."""
    parts: list[Tokens] = []
    while max_pairs > 0 and max_tokens > 0:
        queries, titles = zip(*islice(stream, min(SLAB // 4, max_pairs)), strict=True)
        parts.append(encoder.encode(queries, titles))
        max_pairs, max_tokens = max_pairs - len(queries), max_tokens - parts[-1].lengths.sum()
    return Tokens.joined(parts)


def teach_exits(
    graph: Path, depths: Sequence[float], tokens: Tokens, grades: int, seed: int, title: str
) -> torch.nn.ModuleList:
    """One pass of the encoder, as it is served, over the pairs. The exits learn from each batch twice."""
    session, batches = open_session(with_hidden_states(graph, depths)), _batches(tokens, seed)
    torch.manual_seed(seed)
    width, steps = int(session.get_modelmeta().custom_metadata_map["width"]), 2 * len(batches)
    exits = torch.nn.ModuleList(Exit(width, grades) for _ in depths)
    optimizer = torch.optim.AdamW(exits.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (WARMUP * steps), 1 - step / steps)
    )
    bf16, recent = has_bf16(torch.device("cpu")), deque[list[torch.Tensor]](maxlen=REPEAT_AFTER)
    with progress(title, len(batches)) as update, _encoded(session, tokens, batches) as encoded:
        for done, batch in enumerate(encoded):
            recent.append(batch)
            for logits, *states in (batch, recent[0]):
                with torch.autocast("cpu", enabled=bf16):
                    outputs = torch.stack([exit(hidden) for exit, hidden in zip(exits, states, strict=True)])
                _loss(outputs, logits).backward()
                torch.nn.utils.clip_grad_norm_(exits.parameters(), 5.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            if done % 16 == 0:
                for exit, hidden in zip(exits, batch[1:], strict=True):
                    exit.get_buffer("reach").clamp_(min=hidden.abs().amax((0, 1)))
            update(done + 1, "")
    return exits.eval()


@contextmanager
def _encoded(session: Any, tokens: Tokens, batches: list[np.ndarray]) -> Iterator[Iterator[list[torch.Tensor]]]:
    """Each batch's logits and hidden states. They are computed ahead, on all cores, while torch keeps to one."""
    pool, running = ThreadPoolExecutor(usable_cores()), deque[Future]()

    def results() -> Iterator[list[torch.Tensor]]:
        for done in range(len(batches)):
            for rows in batches[done + len(running) : done + BATCHES_AHEAD]:
                running.append(pool.submit(session.run, None, feed(session, tokens, rows)))
            yield list(map(torch.from_numpy, running.popleft().result()))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _batches(tokens: Tokens, seed: int) -> list[np.ndarray]:
    """The readable pairs in random order. A batch has one length, since the export takes no padding."""
    rng, batches = np.random.default_rng(seed), []
    for length in np.unique(tokens.lengths[~tokens.unreadable]):
        rows = rng.permutation(np.flatnonzero((tokens.lengths == length) & ~tokens.unreadable))
        batches += np.array_split(rows, -(-len(rows) // BATCH_SIZE))
    return [batches[index] for index in rng.permutation(len(batches))]


def _loss(outputs: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Cross-entropy with the encoder's probabilities, and the Laplace likelihood of each exit's expected error."""
    estimates, log_errors = outputs[..., :-1], outputs[..., -1]
    best_two = estimates.detach().topk(2).indices
    errors = (estimates.detach() - logits).gather(2, best_two).diff()[..., 0].abs()
    cross_entropy = -(logits.softmax(1) * estimates.log_softmax(2)).sum()
    return (cross_entropy + ERROR_WEIGHT * (errors * (-log_errors).exp() + log_errors).sum()) / BATCH_SIZE
