"""Made-up pairs, on which a model can teach a student how it treats queries that it never saw."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

Pair = tuple[str, str]
MAX_QUERY_WORDS = 12


def made_up_pairs(pairs: Sequence[Pair], seed: int) -> Iterator[Pair]:
    """An endless stream of new queries, made of the words of real queries and titles, each with a likely result.

    Random pairings would be plainly irrelevant, and teach nothing about the close cases that rankers return.
    """
    rng, results, containing = random.Random(seed), defaultdict(list), defaultdict(list)
    for query, title in pairs:
        results[query].append(title)
    for title in dict.fromkeys(title for _, title in pairs):
        for word in dict.fromkeys(title.lower().split()):
            containing[word].append(title)
    queries = list(results)

    def some_words(text: str, count: int) -> list[str]:
        words = text.split()
        start = rng.randrange(max(1, len(words) - count + 1))
        return words[start : start + count]

    while True:
        query = rng.choice(pairs)[0] if rng.random() < 0.5 else rng.choice(queries)
        title, other = rng.choices(results[query], k=2)
        words = [word for word in query.split() if rng.random() < 0.6][:MAX_QUERY_WORDS] if rng.random() < 0.75 else []
        words = query.split()[:MAX_QUERY_WORDS] if rng.random() < 0.15 else words
        added = some_words(title if rng.random() < 0.4 else other, rng.choice([0, 1, 1, 2, 2, 3] if words else [2, 3]))
        words = words + added if rng.random() < 0.5 else added + words
        if rng.random() < 0.35:  # A word that the title probably lacks.
            words.insert(rng.randrange(len(words) + 1), " ".join(some_words(rng.choice(rng.choice(pairs)), 1)))
        if rng.random() < 0.3:
            place = rng.randrange(len(words))
            words[place] = _respelt(words[place], rng)
        if (draw := rng.random()) < 0.3:  # What a keyword search might return.
            title = rng.choice(containing.get(rng.choice(words).lower()) or [title])
        elif draw < 0.35:
            title = rng.choice(pairs)[1]
        elif draw < 0.38:  # Longer text than the labels have.
            title = " ".join([title, other, rng.choice(pairs)[1]])
        yield " ".join(words), title


def _respelt(word: str, rng: random.Random) -> str:
    """A word as people also type it: with or without a final s, or with a letter missing, doubled or misplaced."""
    if rng.random() < 0.4 or len(word) < 4:
        return word.removesuffix("s") if len(word) > 1 and word.endswith("s") else f"{word}s"
    place = rng.randrange(1, len(word) - 1)
    letter, following = word[place], word[place + 1]
    return word[:place] + rng.choice([following, letter + letter + following, following + letter]) + word[place + 2 :]
