"""What `cgx info` says of a model and of the machine, as plain data."""

import math
import platform
from pathlib import Path
from typing import Any

from safetensors import safe_open

from cyclegan_export import __version__
from cyclegan_export.export.engine_file import engine_facts
from cyclegan_export.machine import cores
from cyclegan_export.models.card import serialize_scale
from cyclegan_export.prepare.cache import cache_folder, cap_bytes, used_bytes
from cyclegan_export.prepare.find import list_runs
from cyclegan_export.prepare.hardware import cpu_name, gpu_names
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.software import versions
from cyclegan_export.prepare.survey import Setting, install_faults, survey
from cyclegan_export.prepare.target import RUNS_ON, choose_target


def describe_model(model: Model) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "file": model.source,
        "kind": model.kind,
        "bytes": model.source.stat().st_size,
        "digest": model.digest,
        "direction": model.direction,
        "in_channels": model.in_channels,
        "out_channels": model.out_channels,
        "scale": serialize_scale(model.scale),
        "backends": RUNS_ON[model.kind],
        "precision": model.precision,
    }
    if card := model.card:
        facts |= card.to_dict() | {"architecture": str(card.spec)}
    if model.kind == "weights":
        with safe_open(model.path, "numpy") as file:
            names = file.keys()
            facts["parameters"] = sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    if model.kind == "engine":
        engine = engine_facts(model.source)
        facts["engine"] = {
            "built by": f"{engine.flavour} {engine.version}",
            "compute capability": engine.capability,
            "profile": str(engine.profile),
            "checked where built": engine.checked,
        }
    return facts


def serialize_setting(setting: Setting) -> dict[str, str]:
    """The keys are also the names of the flags that select `setting`."""
    return {"backend": setting.backend, "device": setting.device, "precision": setting.precision}


def describe_machine(runs: Path) -> dict[str, Any]:
    settings, left_out = survey()
    target = choose_target()
    return {
        "versions": {"cgx": __version__, "Python": platform.python_version(), **versions()},
        "cpu": cpu_name(),
        "cores": cores(),
        "gpus": gpu_names(),
        "backends": [serialize_setting(setting) for setting in settings],
        "unavailable": left_out,
        "auto": {"backend": target.backend, "device": target.device, "precisions": target.precisions},
        "faults": install_faults(),
        "cache": {"folder": cache_folder(), "bytes": used_bytes(), "cap_bytes": cap_bytes()},
        "runs": {"folder": runs, "names": [run.name for run in list_runs(runs)]},
    }
