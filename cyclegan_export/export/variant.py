"""The forms that an export can take, and their names."""

from dataclasses import dataclass
from typing import Literal, get_args

from cyclegan_export.errors import UsageError
from cyclegan_export.export.profile import Io, Profile


@dataclass(frozen=True)
class Variant:
    precision: Literal["fp32", "fp16"] = "fp32"
    io: Io = "uint8"
    shape: Profile | None = None

    def __post_init__(self) -> None:
        if self.io not in get_args(Io):
            raise UsageError(f"There is no io {self.io!r}. Use uint8 or float.")

    def stem(self, direction: str) -> str:
        """Each choice but the default is in the name, so that no export can be taken for another."""
        parts = direction, self.precision, self.io, str(self.shape or "").replace(":", "-")
        return ".".join(part for part in parts if part not in ("fp32", "uint8", ""))

    @property
    def flags(self) -> list[str]:
        """The options of `cgx export` that ask for it."""
        return [
            *(["--fp16"] if self.precision == "fp16" else []),
            *(["--io", self.io] if self.io != "uint8" else []),
            *(["--shape", str(self.shape)] if self.shape else []),
        ]

    @property
    def profile(self) -> Profile:
        """What its engine takes."""
        return self.shape or Profile.fitting()
