"""A tuned GPU script: the module in fp16 and channels_last, batches of 32, OpenCV codecs on threads."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import cv2
import numpy as np
import torch
from folder_job import parser

from cyclegan_export.models.weights import load_generator

BATCH_SIZE = 32
PREFETCHED_BATCHES = 16

arguments = parser(__doc__).parse_args()
arguments.destination.mkdir(parents=True, exist_ok=True)
generator = load_generator(arguments.model).to("cuda", torch.half, memory_format=torch.channels_last)


def read_batch(paths):
    return paths, torch.from_numpy(np.stack([cv2.imread(str(path)) for path in paths])).pin_memory()


def write_batch(paths, images, copied):
    copied.synchronize()
    for path, image in zip(paths, images.numpy(), strict=True):
        cv2.imwrite(str(arguments.destination / f"{path.stem}.png"), image)


def iterate_batches(pool):
    pending = deque()
    for paths in batched(sorted(arguments.source.iterdir()), BATCH_SIZE):
        pending.append(pool.submit(read_batch, paths))
        if len(pending) > PREFETCHED_BATCHES:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


with ThreadPoolExecutor(arguments.cores) as readers, ThreadPoolExecutor(arguments.cores) as writers:
    writes = []
    for paths, images in iterate_batches(readers):
        with torch.inference_mode():
            inputs = images.cuda(non_blocking=True).flip(3).permute(0, 3, 1, 2).half() / 127.5 - 1
            outputs = ((generator(inputs).float() + 1) * 127.5).round().byte().permute(0, 2, 3, 1).flip(3)
            images = outputs.contiguous().to("cpu", non_blocking=True)
        copied = torch.cuda.Event(blocking=True)
        copied.record()
        writes.append(writers.submit(write_batch, paths, images, copied))
    for write in writes:
        write.result()
