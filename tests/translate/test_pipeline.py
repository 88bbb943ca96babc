import threading
import time

import numpy as np
import pytest

from cyclegan_export.errors import DeviceMemoryError, PictureError
from cyclegan_export.translate import pipeline
from cyclegan_export.translate.batches import Batches
from cyclegan_export.translate.pipeline import Pipeline, Work


class Network:
    def __init__(self, lanes=2, batch=4, during=lambda pixels: None):
        self.lanes, self.batch, self.during, self.shapes = lanes, batch, during, []

    def batch_size(self, height, width):
        return self.batch

    def stop(self):
        self.stopped = True

    def __call__(self, pixels):
        self.shapes.append(pixels.shape)
        self.during(pixels)
        return 255 - pixels


class Peak:
    def __init__(self):
        self.now = self.most = 0
        self.lock = threading.Lock()

    def add(self, amount):
        with self.lock:
            self.now += amount
            self.most = max(self.most, self.now)


def run(sides, network, cores=3, cost=1, held=None):
    """Picture i is a square of the value i. Gives what each has become."""
    sources, held = list(enumerate(sides)), held or Peak()

    def read(source, budget):
        index, side = source
        budget.take(cost)
        held.add(1)

        def finish(result):
            held.add(-1)
            return index, result

        yield Work(np.full((side, side, 1), index, np.uint8), False, cost, finish)

    with Pipeline(sources, read, lambda _: [network], cores) as results:
        return dict(results)


@pytest.mark.parametrize("seed", range(12))
def test_every_picture_gets_its_own_result(seed):
    random = np.random.default_rng(seed)
    sides = random.integers(1, 5, random.integers(0, 200))
    network = Network(lanes=int(random.integers(1, 5)), batch=int(random.integers(1, 9)))
    cost = int(random.choice([1, pipeline.PIXELS_A_CORE // 2, 100 * pipeline.PIXELS_A_CORE]))
    results = run(sides[:20] if cost > 1 else sides, network, int(random.integers(1, 9)), cost)
    assert len(results) == len(sides[:20] if cost > 1 else sides)
    for index, result in results.items():
        assert np.array_equal(result, np.full((sides[index], sides[index], 1), 255 - index))
    assert all(shape[0] <= network.batch for shape in network.shapes)


def test_mixed_sizes_still_make_full_batches():
    network = Network(lanes=1, batch=8, during=lambda _: time.sleep(0.01))
    run([2, 3] * 80, network)
    assert np.median([shape[0] for shape in network.shapes]) == 8


def test_lanes_run_at_once():
    together = threading.Barrier(3, timeout=20)
    assert len(run([2] * 3, Network(lanes=3, batch=1, during=lambda _: together.wait()))) == 3


def test_the_last_pictures_are_shared_among_the_lanes():
    batches = Batches(producers=1, timeout_seconds=0.02)
    for index in range(16):
        batches.put((8, 8), index)
    batches.producer_done()
    assert batches.take(lambda height, width: 16, lanes=2) == list(range(8))


def test_reading_waits_for_a_slow_network():
    held = Peak()
    slow = Network(during=lambda _: time.sleep(0.002))
    run([2] * 40, slow, cores=3, cost=pipeline.PIXELS_A_CORE // 2, held=held)
    assert 1 < held.most <= 6


def test_huge_pictures_have_the_network_to_themselves():
    inside = Peak()

    def during(_):
        inside.add(1)
        time.sleep(0.02)
        inside.add(-1)

    run([1500] * 4, Network(lanes=4, batch=1, during=during))
    assert inside.most == 1


def test_a_picture_too_large_for_the_device_fails_alone():
    def during(pixels):
        if pixels.shape[1] == 9:
            raise DeviceMemoryError

    results = run([2, 9, 2], Network(during=during))
    assert [isinstance(results[index], PictureError) for index in range(3)] == [False, True, False]


def test_a_fault_in_a_thread_ends_them_all_and_reaches_the_caller():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        run([2] * 100, Network(during=lambda _: 1 / 0), cost=pipeline.PIXELS_A_CORE)
    assert set(threading.enumerate()) <= before
