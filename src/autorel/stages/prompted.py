"""An instruction model that grades by a rubric, on this machine or behind a server."""

from collections.abc import Collection, Sequence
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from autorel.atomic import write_bytes
from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.pairs import TITLE_FIELDS
from autorel.errors import AutorelError, require
from autorel.scoring.prompted.prompt import Prompt
from autorel.scoring.prompted.settings import Prompted
from autorel.scoring.scorer import Scorer
from autorel.settings.values import user_path
from autorel.stages.kind import OWN_PRECISION, StageKind, StageRequest, digest
from autorel.stages.runtime import Runtime
from autorel.store.stages import Serving, Stage

RUBRIC = "rubric.txt"
LOCAL_KEYS = {"name", "model", "rubric", "max_characters", "named_fields", "url", "precision"}
"""The settings that apply without a server."""


@dataclass(frozen=True)
class PromptedStage(Prompted, StageKind):
    path_keys = ("model", "rubric")
    forecast_rows = 200
    max_actors = 1  # So that its spending cap and concurrency hold for the whole job.

    @property
    def reads(self) -> Sequence[str]:
        return (TITLE_FIELDS,) if self.named_fields else ()

    @property
    def paid(self) -> bool:
        return self.url is not None

    def unused_keys(self) -> tuple[list[str], str]:
        if self.url:
            return ["stage.precision"], "with stage.url"
        return [f"stage.{key}" for key in asdict(self) if key not in LOCAL_KEYS], "without stage.url"

    def stored_settings(self) -> dict[str, Any]:
        """The rubric gets a file of its own, and a model's folder an absolute path."""
        folder = user_path(self.model)
        model = str(folder.absolute()) if not self.url and folder.is_dir() else self.model
        settings = asdict(replace(self, model=model, rubric=None))
        # Format 1's digests lack the keys that have a default, so those count only when they are changed.
        defaults = {each.name: each.default for each in fields(Prompted)}
        return {key: value for key, value in settings.items() if value != defaults.get(key, MISSING)}

    def vetted(self, stored: Stage | None, given: Collection[str]) -> Self:
        """Record the server, key and rubric that the user gave. A rubric's path that is only stored is not read."""
        from autorel.scoring.prompted import consent

        if self.url and (stored is None or "stage.url" in given):
            consent.note_server(self.url)
            if self.key_env:
                consent.check_key(self.name, self.key_env, self.url, given=True)
        if not self.rubric:
            return self
        pairing = consent.pairing(user_path(self.rubric).absolute(), self.url)
        if stored is None or "stage.rubric" in given:
            consent.allow(pairing)
        elif not consent.is_allowed(pairing):
            if (stored.folder / RUBRIC).is_symlink():
                self._own_prompt(stored)  # Refuses a link to any other text.
            say(f"{self.name} uses its own copy of the rubric. It reads {self.rubric} once you give stage.rubric=.")
            return replace(self, rubric=str(stored.folder / RUBRIC))
        return self

    def fingerprint(self, scale: Scale) -> str:
        return self._fingerprint(self.stored_settings()["model"], self.prompt(scale))

    def _fingerprint(self, model: str, prompt: Prompt) -> str:
        decoding, message = self.max_tokens if self.url else self.precision, prompt.message("", "")
        return digest(model, self.url, decoding, message, self.max_characters, *self.reads, *prompt.grouping)

    def digests(self, request: StageRequest, stored: Stage | None = None) -> list[str]:
        """Unlike the fingerprint, this covers every setting, so that ``fit`` stores a new price or cap."""
        return [digest(self.stored_settings(), self.fingerprint(request.labelled.scale))]

    def make(self, folder: Path, request: StageRequest) -> Stage | None:
        stage = super().make(folder, request)
        write_bytes(folder / "stage" / RUBRIC, f"{self.prompt(request.labelled.scale).rubric}\n".encode())
        return stage

    def prepare(self, stage: Stage, runtime: Runtime) -> Serving:
        """``precision=auto`` depends on the machine, and a speed measured in another precision does not count."""
        gpu = not self.url and runtime.on_gpu()
        serving = stage.serving("prompted") or Serving(engine="prompted", precision=OWN_PRECISION, gpu=gpu)
        if self.url or self.precision != "auto":
            return serving
        require("torch", "train", "A local prompted model")
        import torch

        from autorel.models.pretrained import has_bf16

        precision = "bf16" if has_bf16(torch.device("cuda" if gpu else "cpu")) else "float32"
        if precision == serving.precision:
            return serving
        return msgspec.structs.replace(serving, precision=precision, gpu=gpu, pairs_per_second=None)

    def _own_prompt(self, stage: Stage) -> Prompt:
        """The prompt with the stage's own copy of the rubric. It must not have changed since the stage was scored."""
        copy = stage.folder / RUBRIC
        prompt = replace(self, rubric=str(copy)).prompt(stage.scale)
        if self._fingerprint(self.model, prompt) == stage.info.fingerprint:
            return prompt
        if copy.is_symlink():  # It could lead to any of this user's files.
            raise AutorelError(f"{copy} is a link to {copy.resolve()}, which is not its rubric. Restore the rubric.")
        raise AutorelError(
            f"The prompt of {self.name} has changed since it was scored, so its calibration no longer holds. "
            f"To adopt the change: autorel fit stage.rubric={copy}"
        )

    def open(self, stage: Stage, runtime: Runtime) -> Scorer:
        prompt = self._own_prompt(stage)
        if self.url:
            from autorel.scoring.prompted.consent import check_key, check_table
            from autorel.scoring.prompted.remote import RemotePromptScorer

            if self.key_env:
                check_key(self.name, self.key_env, self.url)
            for source in runtime.sources:
                check_table(self.name, self.url, *source)
            return RemotePromptScorer(self, prompt, runtime.cache, runtime.budget(self.name, self.max_dollars))
        require("torch", "train", "A local prompted model")
        from autorel.scoring.prompted.local import LocalPromptScorer

        return LocalPromptScorer(self, prompt, runtime.on_gpu(), runtime.workers)
