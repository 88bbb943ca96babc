from copy import deepcopy

import numpy as np
import pytest
import torch
from peers.plain_training import stock

from cyclegan_export.backends.devices import can_compile, working_on
from cyclegan_export.models.card import DIRECTIONS
from cyclegan_export.train import augment
from cyclegan_export.train.batches import DICE, Batch
from cyclegan_export.train.pool import Pool
from cyclegan_export.train.recipe import Recipe
from cyclegan_export.train.trainer import Trainer


def trainer_for(settings, device="cpu"):
    recipe = Recipe.from_settings({"steps": 20, "precision": "fp32", "compile": "off"} | settings)
    return Trainer(recipe, {d: recipe.generator_spec(d) for d in DIRECTIONS}, torch.device(device))


def random_batch(seed, count=2, channels_b=3):
    random = np.random.default_rng(seed)
    a, b = (random.integers(0, 256, (count, 16, 16, c), dtype=np.uint8) for c in (3, channels_b))
    return Batch(a, b, random.random((2, count, DICE), np.float32), is_short=count < 2)


@pytest.fixture(params=["off", "on"], ids=["as one", "in halves"])
def spread(request):
    """Settings for each way of taking a step on two cores. The compiler itself would take minutes."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with torch.compiler.set_stance("force_eager"):
        yield {"compile": request.param}
    torch.set_num_threads(before)


def test_each_step_repeats_exactly_from_the_saved_state(tiny, spread):
    settings = tiny | spread | {"pool_size": 0}
    unbroken = trainer_for(settings)
    for seed in range(6):
        # A trainer's first step takes its halves in turn, and the later ones side by side.
        resumed = trainer_for(settings)
        resumed.load_state_dict(deepcopy(unbroken.state_dict()))
        for trainer in (unbroken, resumed):
            trainer.step(random_batch(seed))
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("network", [{}, {"generator": "unet", "levels": 3}], ids=["resnet", "unet"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("identity_weight", "channels_b"), [(5, 3), (0, 1)])
def test_losses_and_gradients_are_those_of_the_paper(
    tiny, spread, network, count, identity_weight, channels_b
):
    plain = {"augment": False, "pool_size": 0, "cycle_weight": 10, "init": "default"} | spread | network
    trainer = trainer_for(tiny | plain | {"identity_weight": identity_weight, "channels_b": channels_b})
    g, d = stock(trainer.generators).double(), stock(trainer.discriminators).double()
    batch = random_batch(0, count, channels_b)
    a, b = (
        torch.tensor(pixels / 255 * 2 - 1).permute(0, 3, 1, 2).contiguous() for pixels in (batch.a, batch.b)
    )

    expected = {
        "gan_ab": ((d.b(g.ab(a)) - 1) ** 2).mean(),
        "gan_ba": ((d.a(g.ba(b)) - 1) ** 2).mean(),
        "cycle_a": (g.ba(g.ab(a)) - a).abs().mean(),
        "cycle_b": (g.ab(g.ba(b)) - b).abs().mean(),
        "discriminator_a": (((d.a(a) - 1) ** 2).mean() + (d.a(g.ba(b)) ** 2).mean()) / 2,
        "discriminator_b": (((d.b(b) - 1) ** 2).mean() + (d.b(g.ab(a)) ** 2).mean()) / 2,
    }
    total = expected["gan_ab"] + expected["gan_ba"] + 10 * (expected["cycle_a"] + expected["cycle_b"])
    if identity_weight:
        expected |= {"identity_a": (g.ba(a) - a).abs().mean(), "identity_b": (g.ab(b) - b).abs().mean()}
        total = total + 5 * (expected["identity_a"] + expected["identity_b"])
    gradients = torch.autograd.grad(total, list(g.parameters())) + torch.autograd.grad(
        expected["discriminator_a"] + expected["discriminator_b"], list(d.parameters())
    )

    torch.testing.assert_close(trainer.step(batch), expected, check_dtype=False, rtol=1e-5, atol=1e-6)
    weights = [*trainer.generators.parameters(), *trainer.discriminators.parameters()]
    for weight, gradient in zip(weights, gradients, strict=True):
        assert (weight.grad - gradient).norm() <= 1e-3 * gradient.norm()


def test_the_norm_that_is_compiled_is_the_stock_one(tiny):
    generator, pictures = trainer_for(tiny).generators.ab, torch.randn(2, 3, 16, 16)
    traced = torch.compile(generator, backend="eager")
    torch.testing.assert_close(traced(pictures), generator(pictures), atol=1e-4, rtol=0)


def test_normal_initialisation_has_the_published_spread(tiny):
    trainer = trainer_for(tiny | {"width": 16})
    assert trainer.generators.ab.blocks[0].first.conv.weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert not trainer.generators.ab.head.conv.bias.any()


def test_the_average_moves_half_way_in_a_half_life(tiny):
    trainer = trainer_for(tiny | {"average_half_life": 1, "steps": 2000})
    trainer.steps_done = 1000
    before = trainer.averaged.ab.stem.conv.weight.clone()
    trainer.step(random_batch(0))
    after = trainer.generators.ab.stem.conv.weight
    assert not torch.equal(before, after)
    torch.testing.assert_close(trainer.averaged.ab.stem.conv.weight, (before + after) / 2, atol=1e-8, rtol=0)


def test_the_pool_does_what_a_list_would():
    random, pool, past = torch.Generator().manual_seed(0), Pool(4, 1, 1), []
    for start in range(0, 90, 3):
        fakes, dice = torch.arange(start, start + 3.0), torch.rand(3, 2, generator=random)
        expected = []
        for fake, (coin, place) in zip(fakes.tolist(), dice.tolist(), strict=True):
            if len(past) < 4:
                past.append(fake)
            elif coin < 0.5:
                fake, past[int(place * 4)] = past[int(place * 4)], fake
            expected.append(fake)
        assert pool(fakes.view(3, 1, 1, 1), dice).flatten().tolist() == expected


def test_augmentation_shifts_by_an_eighth_at_most_and_fills_with_grey():
    pictures = torch.rand(1, 3, 16, 16)
    shifted = augment.augment(pictures, torch.tensor([[0.5, 0.5, 0.5, 0.999, 0.5]]))
    torch.testing.assert_close(shifted[:, :, 2:], pictures[:, :, :-2])
    assert not shifted[:, :, :2].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.05), ("fp16", 0.05)])
def test_graphed_steps_follow_the_cpu_without_waiting_for_the_device(tiny, precision, tolerance):
    batches = [random_batch(seed, count=1 if seed == 6 else 2) for seed in range(20)]
    on_cpu = trainer_for(tiny)
    expected = [torch.stack(list(on_cpu.step(batch).values())).detach() for batch in batches]
    with working_on(torch.device("cuda", 0), one_shape=True):
        on_gpu, terms = trainer_for(tiny | {"precision": precision}, "cuda:0"), []
        on_gpu.scaler._init_scale = 64.0  # So that no step is skipped while the scale settles.
        for step, batch in enumerate(batches):
            torch.cuda.set_sync_debug_mode("error" if step > 6 else "default")
            try:
                terms.append(torch.stack(list(on_gpu.step(batch).values())))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(torch.stack(terms).cpu(), torch.stack(expected), rtol=tolerance, atol=0)


@pytest.mark.skipif(not can_compile(torch.device("cpu")), reason="needs a C++ compiler")
@torch.compiler.set_stance("force_eager")
def test_the_layers_of_a_compiled_run_follow_the_stock_ones_and_resume_exactly(tiny):
    settings = tiny | {"width": 16, "pool_size": 0}
    plain, fast, resumed = (trainer_for(settings | {"compile": choice}) for choice in ("off", "on", "on"))
    torch.testing.assert_close(fast.step(random_batch(0)), plain.step(random_batch(0)), rtol=1e-4, atol=0)
    resumed.load_state_dict(deepcopy(fast.state_dict()))
    for trainer in (fast, resumed):
        trainer.step(random_batch(1))
    torch.testing.assert_close(resumed.state_dict(), fast.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("generator", ["resnet", "unet"])
def test_a_one_way_generator_comes_back_from_a_saturated_tanh(tiny, generator):
    trainer = trainer_for(tiny | {"one_way": True, "generator": generator, "levels": 2})
    head = trainer.generators.ab.head.conv
    head.weight.data.zero_()
    head.bias.data.fill_(30)
    batch = random_batch(0)
    terms = trainer.step(batch)
    assert terms["saturation_b"].item() == pytest.approx((30 - 3.2) ** 2)
    assert terms["likeness_a"].item() == pytest.approx(2 - batch.a.mean() / 127.5)
    assert (head.bias < 30).all()


@pytest.mark.parametrize(("raw", "level"), [(3.15, 255), (-3.15, 0)])
def test_a_one_way_generator_pays_nothing_for_pure_white_or_black(tiny, raw, level):
    trainer = trainer_for(tiny | {"one_way": True})
    head = trainer.generators.ab.head.conv
    head.weight.data.zero_()
    head.bias.data.fill_(raw)
    assert round(127.5 * (1 + np.tanh(raw))) == level
    assert trainer.step(random_batch(0))["saturation_b"] == 0


def test_both_cycles_teach_their_judges_of_features(tiny, spread):
    trainer = trainer_for(tiny | spread | {"discriminator_features": "loaded by the keeper"})
    before = deepcopy(trainer.discriminators)
    for seed in range(2):
        trainer.step(random_batch(seed))
    for name, weights in trainer.discriminators.named_parameters():
        assert torch.equal(weights, before.get_parameter(name)) == name.startswith("features."), name
