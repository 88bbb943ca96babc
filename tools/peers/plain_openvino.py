"""Plain OpenVINO: a plain export in f32 or bf16, with one stream for each lane."""

import os
import threading
from queue import SimpleQueue

from folder_job import Maps, parser, translate
from plain_export import parse_and_export

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino

command = parser(__doc__)
command.add_argument("--bf16", action="store_true")
arguments = parse_and_export(command)

settings = {
    "INFERENCE_PRECISION_HINT": "bf16" if arguments.bf16 else "f32",
    "PERFORMANCE_HINT": "THROUGHPUT" if arguments.lanes > 1 else "LATENCY",
    "NUM_STREAMS": str(arguments.lanes),
    "INFERENCE_NUM_THREADS": arguments.cores,
    "ENABLE_HYPER_THREADING": True,
}
if not arguments.export:  # Writing the cache would only slow a cold start.
    settings["CACHE_DIR"] = str(arguments.model.with_name("openvino-cache"))
compiled = openvino.Core().compile_model(arguments.model, "CPU", settings)

# Twice as many calls as streams, so that no stream waits for a codec.
threads = 2 * arguments.lanes
idle: SimpleQueue[openvino.InferRequest] = SimpleQueue()
for _ in range(threads):
    idle.put(compiled.create_infer_request())
# OpenVINO can deadlock when two threads make its first exchange with NumPy at once.
exchange = threading.Lock()


def network(maps: Maps) -> Maps:
    request = idle.get()
    with exchange:
        request.set_input_tensor(openvino.Tensor(maps, shared_memory=True))
    request.start_async()
    request.wait()
    with exchange:
        result: Maps = request.get_output_tensor().data.copy()
    idle.put(request)
    return result


translate(network, compiled.input().partial_shape[1].get_length(), arguments, threads)
