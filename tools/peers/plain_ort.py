"""Plain ONNX Runtime: a plain export with every graph optimisation on, the cores shared among the lanes."""

import os

from folder_job import parser, translate
from plain_export import parse_and_export

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

arguments = parse_and_export(parser(__doc__))

options = onnxruntime.SessionOptions()
# The lanes share one pool of helpers.
options.intra_op_num_threads = arguments.cores - arguments.lanes + 1
session = onnxruntime.InferenceSession(arguments.model, options, ["CPUExecutionProvider"])
(port,) = session.get_inputs()

translate(lambda maps: session.run(None, {port.name: maps})[0], port.shape[1], arguments, arguments.lanes)
