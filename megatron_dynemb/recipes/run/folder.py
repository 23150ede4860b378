"""The paths in a run's folder, and the reading and writing of its versioned config."""

import contextlib
import hashlib
import json
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from megatron_dynemb.files import UNFINISHED, Location, locate, replacing
from megatron_dynemb.recipes.run import ownership
from megatron_dynemb.recipes.run.settings import (
    RecipeConfig,
    RecipeError,
    RunConfig,
    Settings,
    TrainConfig,
    flag_of,
    flags_for,
    rule_of,
)

_FORMAT, VERSION = "megatron-dynemb run", 3


@dataclass(frozen=True)
class RunFolder:
    path: Location

    @classmethod
    def named_after(cls, config: RunConfig, given: Collection[str] | None = None) -> "RunFolder":
        """Names the folder by a hash of the settings, so that repeating a command resumes it.

        Args:
            given: The names of the only settings that count, if the data decides the others.
        """
        entries = _entries(config, version=_oldest_version_for(config))
        if given is not None:
            entries = {name: config.settings()[name] for name in sorted(given)}
        digest = hashlib.sha256(json.dumps(entries).encode()).hexdigest()
        return cls(Path("runs", f"{config.recipe.model}-{digest[:8]}"))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Location:
        return self.path / "config.json"

    @property
    def metrics(self) -> Location:
        return self.path / "metrics.json"

    @property
    def checkpoint(self) -> Location:
        return self.path / "checkpoint"

    @property
    def best(self) -> Location:
        """The checkpoint of the best step so far, until a run with `patience` has ended."""
        return self.path / "best"

    @property
    def export(self) -> Location:
        return self.path / "export"

    @property
    def tables(self) -> Location:
        return self.export / "tables"

    @property
    def delta(self) -> Location:
        """What has changed in the tables since the run that this one goes on from."""
        return self.export / "delta"

    @property
    def dense(self) -> Location:
        """The export's last file, so a run that has it is finished."""
        return self.export / "dense.pt"

    @property
    def rehearsal(self) -> "RunFolder":
        return RunFolder(self.path / "rehearsal")

    @property
    def prepared(self) -> Location:
        return self.path / ".prepared"

    @property
    def resume(self) -> str:
        """The shell command that resumes the run."""
        return f"dynemb train --resume {shlex.quote(str(self))}"

    def read_config(self, models: Mapping[str, type[RecipeConfig]]) -> RunConfig:
        """Reads config.json. `models` maps each model that the caller accepts to its class."""
        if not self.has_config():
            raise RecipeError(f"{str(self)!r} is not a run of dynemb train: it has no config.json")
        entries = read_json(self.config)
        if entries.get("format") != _FORMAT:
            raise RecipeError(f"{str(self.config)!r} was not written by dynemb train")
        if (version := entries.get("version")) not in range(1, VERSION + 1):
            raise RecipeError(
                f"{str(self.config)!r} has version {version!r}, and this "
                f"release reads up to {VERSION}"
            )
        if (model := entries.get("model")) not in list(models):
            wanted = " or ".join(map(flags_for, models))
            raise RecipeError(f"{str(self)!r} is a run of {flags_for(model)}, not {wanted}")
        try:
            return RunConfig(
                recipe=models[model](**entries["recipe"]),
                training=TrainConfig(**entries["training"]),
                chosen=tuple(entries.get("chosen", ())),
            )
        except (KeyError, TypeError, RecipeError) as error:
            raise RecipeError(f"{str(self.config)!r} is damaged: {error}") from None

    def read_finished(self, models: Mapping[str, type[RecipeConfig]]) -> RunConfig:
        """Does what `read_config` does, and raises unless the run has its export."""
        config = self.read_config(models)
        if not self._has(self.dense):
            raise RecipeError(f"{str(self)!r} has no export yet: finish it with `{self.resume}`")
        return config

    def check_compatible(self, config: RunConfig) -> None:
        """Raises unless the folder is new, empty, or holds a run that `config` can resume."""
        if not self.has_config():
            try:
                names = [child.name for child in self.path.iterdir()]
            except FileNotFoundError:
                return
            except OSError as error:
                raise self._unwritable(error) from None
            if set(names) - {self.config.name + UNFINISHED, self.prepared.name}:
                raise RecipeError(f"{str(self)!r} has files and is not a run: name another folder")
            return
        saved = self.read_config({config.recipe.model: type(config.recipe)})
        for before, now in ((saved.training, config.training), (saved.recipe, config.recipe)):
            for option in fields(now):
                was, value = getattr(before, option.name), getattr(now, option.name)
                rule = rule_of(option)
                is_fixed = not rule.may_change or (
                    rule.steers_validation and saved.training.patience
                )
                if was != value and is_fixed:
                    raise RecipeError(
                        f"{str(self)!r} is a run with {flag_of(option.name)} {was}, not {value}: "
                        "resume it with the same settings, or name another folder with --out"
                    )

    def write_config(self, config: RunConfig) -> None:
        self.check_compatible(config)
        version = _oldest_version_for(config)
        entries = {"format": _FORMAT, "version": version, **_entries(config, version=version)}
        try:
            write_json(self.config, entries)
        except OSError as error:
            raise self._unwritable(error) from None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Creates the folder, and locks a local one against other jobs until the context exits."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(ownership.locked(self.path))
            except OSError as error:
                raise self._unwritable(error) from None
            yield

    def has_config(self) -> bool:
        return self._has(self.config)

    def _has(self, file: Location) -> bool:
        try:
            return file.is_file()
        except OSError as error:
            raise RecipeError(f"cannot read {str(self)!r}: {error.strerror}") from None

    def _unwritable(self, error: OSError) -> RecipeError:
        return RecipeError(f"cannot write in {str(self)!r}: {error.strerror}")


def checkpoint_at(path: str) -> str | Location:
    """Returns the latest checkpoint if `path` is the folder of a run, and else `path`."""
    folder = RunFolder(locate(path))
    if not folder.has_config() or read_json(folder.config).get("format") != _FORMAT:
        return path
    for checkpoint in (folder.checkpoint, folder.rehearsal.checkpoint):
        if (checkpoint / "checkpoint.json").exists():
            return checkpoint
    raise RecipeError(f"{path!r} has no checkpoint yet: go on with `{folder.resume}`")


def _oldest_version_for(config: RunConfig) -> int:
    """A setting that a version lacks has its default there."""
    needed = (
        rule_of(option).since if getattr(settings, option.name) != option.default else 1
        for settings in (config.recipe, config.training)
        for option in fields(settings)
    )
    return max(*needed, config.recipe.since, 2 if config.chosen else 1)


def _entries(config: RunConfig, *, version: int) -> dict[str, Any]:
    def known(settings: Settings) -> dict[str, Any]:
        names = (option.name for option in fields(settings) if rule_of(option).since <= version)
        return {name: getattr(settings, name) for name in names}

    recipe, training = known(config.recipe), known(config.training)
    entries = {"model": config.recipe.model, "recipe": recipe, "training": training}
    return entries | ({"chosen": config.chosen} if version > 1 else {})


def read_json(path: Location, *, version: int | None = None) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RecipeError(f"cannot read {str(path)!r}: {error}") from None
    if not isinstance(entries, dict):
        raise RecipeError(f"{str(path)!r} is damaged: it holds no JSON object")
    if version is not None and entries.get("version") != version:
        raise RecipeError(f"{str(path)!r} is damaged, or a newer release wrote it")
    return entries


def write_json(path: Location, entries: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(entries, indent=1) + "\n")
