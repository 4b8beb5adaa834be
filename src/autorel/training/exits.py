"""Teaching exits to agree with their encoder, whose weights do not change. It needs no labels."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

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
LEARNING_RATE = 1.5e-3
WEIGHT_DECAY = 0.05
WARMUP = 0.05
ERROR_WEIGHT = 0.1
"""The weight in the loss of an exit's estimate of its own error."""
BATCHES_AHEAD = 8


def tokenise(stream: Iterator[Pair], encoder: PairEncoder, max_pairs: int, max_tokens: float) -> Tokens:
    """Pairs from the start of a stream, until either limit is reached."""
    parts: list[Tokens] = []
    while max_pairs > 0 and max_tokens > 0:
        queries, titles = zip(*islice(stream, min(SLAB // 4, max_pairs)), strict=True)
        parts.append(encoder.encode(queries, titles))
        max_pairs, max_tokens = max_pairs - len(queries), max_tokens - parts[-1].lengths.sum()
    return Tokens.joined(parts)


def teach_exits(
    graph: Path, depths: Sequence[int], tokens: Tokens, grades: int, seed: int, title: str
) -> torch.nn.ModuleList:
    """One pass over the pairs. The encoder runs as it is served, and its hidden states are used once and dropped."""
    session, batches = open_session(with_hidden_states(graph, depths)), _batches(tokens, seed)
    torch.manual_seed(seed)
    width = int(session.get_modelmeta().custom_metadata_map["width"])
    exits = torch.nn.ModuleList(Exit(width, grades) for _ in depths)
    optimizer = torch.optim.AdamW(exits.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (WARMUP * len(batches)), 1 - step / len(batches))
    )
    threads, bf16 = torch.get_num_threads(), has_bf16(torch.device("cpu"))
    pool, running = ThreadPoolExecutor(usable_cores()), deque()  # type: ignore[var-annotated]
    torch.set_num_threads(1)  # The encoder has most of the work, and needs the other cores.
    try:
        with progress(title, len(batches)) as update:
            for step in range(len(batches)):
                for rows in batches[step + len(running) : step + BATCHES_AHEAD]:
                    running.append(pool.submit(session.run, None, feed(session, tokens, rows)))
                logits, *states = map(torch.from_numpy, running.popleft().result())
                with torch.autocast("cpu", enabled=bf16):
                    outputs = torch.stack([exit(hidden) for exit, hidden in zip(exits, states, strict=True)])
                _loss(outputs, logits).backward()
                torch.nn.utils.clip_grad_norm_(exits.parameters(), 5.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                if step % 16 == 0:
                    for exit, hidden in zip(exits, states, strict=True):
                        exit.get_buffer("reach").clamp_(min=hidden.abs().amax((0, 1)))
                update(step + 1, "")
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
    return exits.eval()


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
