"""A local instruction model, asked for the probability of each grade as its next words. It generates nothing."""

import copy
from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer

from autorel.console import say
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder, Tokens
from autorel.models.pretrained import count_parameters, fetching, has_bf16, is_decoder, load_config, require_memory
from autorel.scoring.backend import Backend
from autorel.scoring.prompted.prompt import Prompt, titles_of
from autorel.scoring.prompted.settings import Prompted

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 2048
MIN_PAIR_TOKENS = 32
PAIR = "\ue000pair\ue000"
"""Stands in for the pair while the chat template is filled in."""
LEAD_IN = "Grade: "
"""Starts the model's reply, so that even a small model goes on with a number."""

Ids = tuple[int, ...]


class LocalPromptScorer(Backend):
    """The rubric's key-value cache is computed once, and each batch carries on from a copy of it."""

    def __init__(self, recipe: Prompted, prompt: Prompt, on_gpu: bool, threads: int | None = None) -> None:
        self.prompt, self._threads = prompt, threads
        device = torch.device("cuda" if on_gpu else "cpu")
        tokenizer, self.model = _load(recipe, device)
        head, tail = _around_pair(tokenizer, prompt, recipe.model)
        shared = tokenizer.encode(head, add_special_tokens=False)
        replies = [tuple(tokenizer.encode(tail + symbol, add_special_tokens=False)) for symbol in prompt.symbols]
        # The tokens that all the replies start with become the end of every prompt. The rest are the grades' answers.
        shared_length = next((at for at, tokens in enumerate(zip(*replies, strict=False)) if len(set(tokens)) > 1), 0)
        ending = replies[0][:shared_length]
        self._answers: list[Ids] = [reply[shared_length:] for reply in replies]
        if not shared_length or len(set(self._answers)) < len(replies):
            raise AutorelError(f"The tokenizer of {recipe.model} cannot tell the grades' numbers apart. Take another.")
        self._columns = _narrow_head(self.model, sorted({token for answer in self._answers for token in answer}))

        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", 1 << 20)
        room = context - len(shared) - max(map(len, self._answers))
        if room - len(ending) < MIN_PAIR_TOKENS:
            raise AutorelError(
                f"The rubric takes {len(shared):,} of the {context:,} tokens that {recipe.model} can read, "
                "which leaves no room for a pair. Shorten it."
            )
        encoder = PairEncoder(_ending_in(tokenizer, ending), room)
        super().__init__(encoder, len(replies), 1, GPU_BATCH_TOKENS if on_gpu else CPU_BATCH_TOKENS, pad=on_gpu)
        self.workers = 1 if on_gpu else threads or torch.get_num_threads()  # torch's own threads share each batch.
        # The supported versions of transformers know the cache by two names.
        self._keyword = "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"
        with torch.inference_mode():
            self._shared = self.model(torch.tensor([shared], device=device), use_cache=True)[self._keyword]

    def score(self, pairs: Pairs) -> np.ndarray:
        self.cut += sum(map(self.prompt.cuts, pairs.queries, pairs.titles))
        queries, titles = map(self.prompt.query_line, pairs.queries), map(self.prompt.title_line, titles_of(pairs))
        return super().score(Pairs(list(queries), list(titles)))

    def logits(self, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
        """Each grade's log-probability, when only the grades' numbers may be written."""
        if self._threads:
            torch.set_num_threads(self._threads)
        result = np.zeros((len(rows), self.grades))
        following = {stem: self._after(stem, tokens, rows) for stem in {answer[:-1] for answer in self._answers}}
        for grade, answer in enumerate(self._answers):
            for step, token in enumerate(answer):
                logits = following[answer[:-1]][:, step]
                allowed = {self._columns[other[step]] for other in self._answers if other[:step] == answer[:step]}
                result[:, grade] += logits[:, self._columns[token]] - np.logaddexp.reduce(logits[:, [*allowed]], axis=1)
        return result

    def _after(self, stem: Ids, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
        """(rows, len(stem) + 1, columns) logits: after the prompt, and after each token of an answer's ``stem``."""
        each, positions = np.arange(len(rows))[:, None], tokens.lengths[rows, None] + np.arange(-1, len(stem))
        ids = np.pad(tokens.batch(rows).ids, ((0, 0), (0, len(stem))))  # No token sees the padding after it.
        ids[each, positions[:, 1:]] = stem
        with torch.inference_mode():
            past = copy.deepcopy(self._shared)
            past.reorder_cache(torch.zeros(len(rows), dtype=torch.long))
            logits = self.model(
                torch.from_numpy(ids).to(self.model.device), use_cache=True, **{self._keyword: past}
            ).logits
        return logits.double().cpu().numpy()[each, positions]


def _load(recipe: Prompted, device: torch.device) -> tuple[Any, Any]:
    halved = has_bf16(device) if recipe.precision == "auto" else recipe.precision == "bf16"
    dtype = torch.bfloat16 if halved else torch.float32
    with fetching(recipe.model):
        config = load_config(recipe.model)
        if not is_decoder(config):
            raise AutorelError(
                f"{recipe.model} does not write text, so it cannot be prompted. Take an instruction model."
            )
        advice = "Take a smaller model, or ask a server with stage.url=."
        require_memory(count_parameters(config) * dtype.itemsize, device, f"Prompting {recipe.model}", advice)
        model = AutoModelForCausalLM.from_pretrained(
            recipe.model, config=config, dtype=dtype, device_map={"": device}, trust_remote_code=False
        )
        return AutoTokenizer.from_pretrained(recipe.model, trust_remote_code=False), model.eval()


def _around_pair(tokenizer: Any, prompt: Prompt, model: str) -> tuple[str, str]:
    """The text before a pair, and the text from there to the grade."""
    message = prompt.instructions + PAIR
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            date_string="1 Jan 2025",  # Llama 3's template would put in today's date, and answers would drift with it.
        )
    else:
        say(f"{model} has no chat template, so it gets the prompt as plain text.")
        text = f"{tokenizer.bos_token or ''}{message}\n"
    head, _, tail = text.rpartition(PAIR)
    return head, tail + LEAD_IN


def _ending_in(tokenizer: Any, ending: Sequence[int]) -> Tokenizer:
    """A tokenizer that follows each pair with ``ending``, and adds nothing else."""
    plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    special = {"id": "ending", "ids": list(ending), "tokens": tokenizer.convert_ids_to_tokens(list(ending))}
    plain.post_processor = TemplateProcessing(single="$A ending", pair="$A $B ending", special_tokens=[special])
    return plain


def _narrow_head(model: Any, tokens: list[int]) -> dict[int, int]:
    """Keep only these tokens' logits, and give each one's column.

    They are computed in float32, since bf16 rounds a logit near 20 to an eighth, which would tie the grades.
    """
    whole = model.get_output_embeddings()
    head = torch.nn.Linear(whole.in_features, len(tokens), whole.bias is not None, device=whole.weight.device)
    head.load_state_dict({name: values[tokens] for name, values in whole.state_dict().items()})
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    model.set_output_embeddings(head)
    return {token: column for column, token in enumerate(tokens)}
