"""What the user asked `train` for, before a saved run or the device has had its say."""

import os
import re
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from cyclegan_export.errors import UsageError
from cyclegan_export.prepare.find import runs_folder
from cyclegan_export.train.recipe import PRESETS, Settings


class Wishes(TypedDict, total=False):
    """The options of `cgx train`. `settings` are those of `--set`."""

    a: str | Path | None
    b: str | Path | None
    preset: str | None
    config: str | Path | None
    settings: Settings
    name: str | None
    runs: str | Path | None
    device: str
    minutes: float | None


@dataclass(frozen=True, kw_only=True)
class Request:
    data: Path | None = None
    a: Path | None = None
    b: Path | None = None
    preset: str | None = None
    settings: Settings = field(default_factory=dict)
    named: tuple[str, ...] = ()
    """The settings that did not come from a file, which may list them all."""
    name: str | None = None
    runs: Path = Path("checkpoints")
    device: str = "auto"
    minutes: float | None = None

    def __post_init__(self) -> None:
        if bool(self.a) != bool(self.b) or (self.data and self.a):
            raise UsageError("Give either DATA, or both --a and --b.")
        if self.preset is not None and self.preset not in PRESETS:
            raise UsageError(f"There is no preset {self.preset!r}. Use {' or '.join(PRESETS)}.")
        if self.name is not None and (
            self.name in ("", "..", "bundled") or Path(self.name).name != self.name
        ):
            raise UsageError(f"A run cannot be named {self.name!r}. Choose a plain folder name.")
        if self.minutes is not None and not self.minutes > 0:
            raise UsageError(f"minutes must be above 0, not {self.minutes}.")

    @classmethod
    def of(cls, data: str | Path | None = None, **wishes: Unpack[Wishes]) -> Self:
        config, runs = wishes.pop("config", None), runs_folder(wishes.pop("runs", None))
        if config and wishes.get("preset"):
            raise UsageError('Give either --preset or --config. A config file can say preset = "NAME".')
        given: dict[str, Any] = {"data": data, **wishes}
        given |= {key: Path(given[key]) for key in _PLACES if given.get(key)}
        request = cls(**given, runs=runs, named=tuple(wishes.get("settings", ())))
        return request.over(Path(config)) if config else request

    def over(self, config: Path) -> Self:
        """This request, with what it leaves open taken from a TOML file."""
        try:
            settings = _parse_toml(config.read_text(encoding="utf-8-sig"), str(config))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{config} is not TOML in UTF-8: {error}") from error
        places: dict[str, Any] = {key: Path(str(settings.pop(key))) for key in _PLACES if key in settings}
        preset = str(settings.pop("preset", "paper"))
        return replace(
            self,
            **({} if self.places else places),
            preset=self.preset or preset,
            settings=layered(settings, self.settings),
        )

    @property
    def places(self) -> dict[str, Path]:
        """The folders that were named."""
        return {key: place for key in _PLACES if (place := getattr(self, key))}

    @property
    def data_folder(self) -> Path:
        return self.data or Path("data")

    @property
    def domain_folders(self) -> tuple[Path, Path]:
        return self.a or self.data_folder / "trainA", self.b or self.data_folder / "trainB"

    @property
    def run_name(self) -> str:
        folders = self.domain_folders if self.a else [self.data_folder]
        names = [folder.resolve().name if folder.name in ("", "..") else folder.name for folder in folders]
        return self.name or "2".join(names)


_PLACES = ("data", "a", "b")
_PATH_KEYS = (*_PLACES, "start_from", "discriminator_features")


def layered(*layers: Settings) -> Settings:
    """Later layers win. One that gives the length in epochs also undoes a length in steps."""
    settings: dict[str, Any] = {}
    for layer in layers:
        if any(key in layer and layer[key] != settings.get(key) for key in ("epochs", "decay_epochs")):
            settings.pop("steps", None)
        settings |= layer
    return settings


def parse_setting(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else a bare word."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UsageError(f"--set takes KEY=VALUE, and {text!r} has no '='.")
    literal = value.lower() if value in ("True", "False") else value
    try:
        return key, _parse_toml(f"{key} = {literal}", "--set")[key]
    except (tomllib.TOMLDecodeError, KeyError):  # KeyError: TOML nests a key that contains a dot.
        return key, value


def _parse_toml(text: str, source: str) -> dict[str, Any]:
    """Parse `text`, and raise UsageError for a Windows path whose backslashes TOML reads as escapes."""
    advice = (
        "A backslash starts an escape sequence inside double quotes. "
        r"Write the path in single quotes, as in 'C:\data\train', or with forward slashes."
    )
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # TOMLDecodeError.lineno needs Python 3.14. An error at the end of the text has no line number.
        match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(match[1]) - 1 if match else -1].strip()
        if re.search(r'(^|[=\[,])\s*"[^"]*\\', line):
            raise UsageError(f"{source}: {line} is not valid TOML. {advice}") from error
        raise
    for key in _PATH_KEYS:
        # "C:\new\train" is valid TOML, for a string with a newline and a tab.
        path = str(settings.get(key, ""))
        if re.search(r"[\x00-\x1f]", path) and not os.path.lexists(path):
            raise UsageError(f"{source}: {key} = {path!r} contains a control character. {advice}")
    return settings
