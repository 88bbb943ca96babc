"""The JSON file beside an engine. The engine itself stays plain, so that trtexec and Triton can load it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cyclegan_export.errors import ModelError
from cyclegan_export.export.profile import Profile
from cyclegan_export.models.card import Card

FORMAT_VERSION = 1
# Stored key -> attribute of EngineFacts. The keys are the file format and never change.
ENGINE_ATTRIBUTES = {
    "flavour": "flavour",
    "version": "version",
    "capability": "capability",
    "profile": "profile",
    "precision": "precision",
    "io": "io",
    "in_channels": "in_channels",
    "out_channels": "out_channels",
    "checked": "checked",
    "sha256": "sha256",
    "onnx": "onnx",
    "onnx_sha256": "onnx_sha256",
    "command": "command",
    "card": "card",
}


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    flavour: str
    version: str
    capability: str
    profile: Profile
    precision: Literal["fp32", "fp16"]
    io: Literal["uint8", "float"]
    in_channels: int
    out_channels: int
    checked: bool
    """Whether it passed the parity check where it was built. Each GPU that loads it checks it again."""
    sha256: str
    onnx: str
    """The name of the file, in the same folder, that it was built from."""
    onnx_sha256: str
    command: str
    """What builds it again."""
    card: Card | None

    def to_json(self) -> str:
        card = self.card and json.loads(self.card.to_json())
        stored = {key: getattr(self, attribute) for key, attribute in ENGINE_ATTRIBUTES.items()}
        stored |= {"profile": str(self.profile), "card": card}
        return json.dumps({"cgx_engine": FORMAT_VERSION, **stored}, indent=2) + "\n"


def facts_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def engine_facts(engine: Path) -> EngineFacts:
    path = facts_path(engine)
    if not path.is_file():
        raise ModelError(
            f"{engine} has no {path.name} beside it. Copy that file too, or build both with: "
            "cgx export --engine. For an engine that cgx did not build, give its .onnx instead."
        )
    try:
        stored = json.loads(path.read_bytes())
        if stored.pop("cgx_engine") > FORMAT_VERSION:
            raise ModelError(f"{path} was written by a later cgx. Upgrade cgx.")
        stored["card"] = stored["card"] and Card.from_json(json.dumps(stored["card"]))
        stored["profile"] = Profile.parse(stored["profile"])
        return EngineFacts(**{ENGINE_ATTRIBUTES[key]: value for key, value in stored.items()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{path} is damaged, or is not from cgx ({error!r}). Rebuild it with: cgx export --engine"
        ) from error
