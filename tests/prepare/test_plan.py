import random

import pytest

from cyclegan_export.models.spec import ResnetSpec, UnetSpec
from cyclegan_export.prepare.plan import Job, Tuning, plan_job


@pytest.mark.parametrize("backend", ["ort", "torch"])
@pytest.mark.parametrize(
    ("job", "lanes", "threads"), [(Job(100), 8, 1), (Job(1), 1, 8), (Job(100, 4000 * 3000), 1, 8)]
)
def test_a_picture_a_core_but_all_cores_for_a_single_or_huge_one(backend, job, lanes, threads):
    plan = plan_job(job, ResnetSpec(), backend, "cpu", cores=8)
    assert (plan.lanes, plan.threads, plan.batch_size(256, 256)) == (lanes, threads, 1)


def test_a_unet_gets_batches_but_no_core_goes_without():
    assert plan_job(Job(100), UnetSpec(), "ort", "cpu", cores=2).batch_size(128, 128) == 8
    assert plan_job(Job(8), UnetSpec(), "ort", "cpu", cores=2).batch_size(128, 128) == 4


@pytest.mark.parametrize(
    ("spec", "job", "backend", "tuning"),
    [
        (ResnetSpec(), Job(100), "ort", Tuning(tile=8)),
        (ResnetSpec(), Job(10_000, 128 * 128), "ort", Tuning(tile=4)),
        (ResnetSpec(), Job(100, 190 * 254), "ort", Tuning(tile=8)),
        (ResnetSpec(), Job(1), "ort", Tuning(tile=4)),
        (ResnetSpec(), Job(1), "openvino", None),
        (ResnetSpec(), Job(1, 32 * 32), "ort", Tuning(tile=4)),
        (ResnetSpec(upsample="nearest"), Job(1, 1024 * 1024), "ort", Tuning(tile=4)),
        (ResnetSpec(upsample="nearest"), Job(1, 4000 * 3000), "ort", None),
        (UnetSpec(), Job(100), "ort", Tuning(tile=4, strided="all")),
        (UnetSpec(), Job(10, 128 * 128), "ort", Tuning(strided="deep")),
        (None, Job(100), "ort", Tuning(tile=8, strided="all")),
        (None, Job(2), "ort", Tuning(tile=4, strided="deep")),
        (UnetSpec(), Job(100), "openvino", Tuning(strided="none")),
    ],
)
def test_a_graph_is_tuned_as_far_as_the_job_repays(spec, job, backend, tuning):
    assert plan_job(job, spec, backend, "cpu", cores=2).tuning == tuning


def test_networks_that_convolve_at_full_resolution_get_fewer_large_pictures_at_once():
    specs = ResnetSpec(), ResnetSpec(upsample="bilinear"), ResnetSpec(downsample="blur")
    assert [plan_job(Job(100, 512 * 512), spec, "ort", "cpu", cores=32).lanes for spec in specs] == [16, 4, 4]


def test_a_gpu_gets_two_lanes_of_two_million_pixels():
    plan = plan_job(Job(), ResnetSpec(), "torch", "cuda:0", cores=16)
    assert plan.lanes == 2
    assert [plan.batch_size(*size) for size in [(256, 256), (256, 384), (4000, 3000)]] == [32, 16, 1]


def test_every_plan_can_run_and_stays_within_the_cores():
    chance = random.Random(0)
    for _ in range(500):
        cores, backend = chance.randint(1, 200), chance.choice(["ort", "openvino", "torch"])
        job = Job(chance.randint(0, 300), int(10 ** chance.uniform(0, 8)))
        plan = plan_job(job, chance.choice([None, UnetSpec()]), backend, "cpu", cores)
        busy = plan.lanes + plan.threads - 1 if backend == "ort" else plan.lanes * plan.threads
        assert min(plan.lanes, plan.threads) >= 1
        assert cores / 2 < busy <= cores
        assert plan.batch_size(chance.randint(1, 3000), chance.randint(1, 3000)) in (1, 2, 4, 8, 16)
