"""Makes every call of the API in a fresh process, and records what that changed. See test_manners.py."""

import json
import logging
import os
import random
import signal
import sys
import threading
import warnings
from importlib import import_module
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageFile

import cyclegan_export as cgx

# What these do on import is their own affair.
for library in "torch._dynamo", "onnxscript", "sympy", "matplotlib.figure":
    import_module(library)


def state():
    return {
        "streams": (sys.stdout, sys.stderr, sys.excepthook, threading.excepthook),
        "interpreter": (sys.getswitchinterval(), sys.getrecursionlimit(), Path.cwd()),
        "warning filters": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "random": random.getstate(),
        "numpy": (np.random.get_state()[1].tolist(), np.random.get_state()[2], np.geterr()),
        "torch random": torch.get_rng_state().tolist(),
        "torch threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "torch flags": (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.mkldnn.enabled,
            torch.backends.cudnn.enabled,
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.allow_tf32,
        ),
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, "HEIF" in Image.OPEN),
        "matplotlib": dict.copy(matplotlib.rcParams),
        **{f"${name}": value for name, value in os.environ.items()},
    }


torch.set_num_threads(3)
before = state()
outcome = cgx.train_model("squares", settings=json.loads(sys.argv[1]), device="cpu")
for backend in "torch", "ort", "openvino":
    cgx.load(backend=backend, device="cpu", concurrent=True)("squares/trainA/0.png")
summary = cgx.translate_folder("squares/trainA", "out")
files = cgx.export_model(direction="ab", engine=False)
findings = cgx.compare_backends("squares/trainA", backends=["ort"], device="cpu", pictures=1)
after = state()

changed = sorted(name for name in before | after if before.get(name) != after.get(name))
done = [outcome.finished, summary.translated, [file.path.name for file in files], findings.failures()]
Path("record.json").write_text(json.dumps({"changed": changed, "done": done}))
