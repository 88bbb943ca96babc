"""Prints the seconds that the network of cgx takes for a picture in a long job. Run as a script."""

import sys
from pathlib import Path

from cyclegan_export.images.read import read_picture
from cyclegan_export.measure.timing import ms_per_picture
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.plan import Job
from cyclegan_export.prepare.translator import open_translator

name, backend, precision, seconds, source, _ = sys.argv[1:]
model = find_model(name)
pixels = read_picture(min(Path(source).iterdir()), channels=model.in_channels).pixels
job = Job(pixels=pixels.shape[0] * pixels.shape[1])
translator = open_translator(model, backend=backend, device="cpu", precision=precision, job=job)
print(ms_per_picture(translator, [pixels], float(seconds)) / 1000)
