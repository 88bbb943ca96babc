import json
import random
from html import escape
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import UnavailableError
from cyclegan_export.images.read import read_picture
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.progress import Progress
from cyclegan_export.quality import features
from cyclegan_export.quality.grid import GAP, LABEL_WIDTH
from cyclegan_export.train import monitor as monitor_module
from cyclegan_export.train import page
from cyclegan_export.train.monitor import MOST_GRID_STEPS, Monitor, Samples

HEALTHY = {
    "gan_ab": 0.4,
    "gan_ba": 0.4,
    "cycle_a": 0.12,
    "cycle_b": 0.12,
    "discriminator_a": 0.15,
    "discriminator_b": 0.15,
    "learning_rate": 2e-4,
}


def mosaics(seed, count=12, channels=3):
    return (
        np.random.default_rng(seed)
        .integers(0, 156, (count, 4, 4, channels), np.uint8)
        .repeat(8, 1)
        .repeat(8, 2)
    )


def marks(seed):
    """Light on black, like digits."""
    return np.where(mosaics(seed, channels=1) > 130, 255, 0).astype(np.uint8)


DARK, LIGHT = mosaics(0), mosaics(1) + 100
GOOD = {"ab": lambda x: x + 100, "ba": lambda x: x - 100}
SAME = {"ab": np.copy, "ba": np.copy}
NEGATIVE = {"ab": np.invert, "ba": np.invert}


@pytest.fixture(autouse=True)
def load_features(monkeypatch):
    """A picture's mean level stands in for the network."""
    extract = Mock(side_effect=lambda pictures: np.array([[picture.mean() / 100] for picture in pictures]))
    monkeypatch.setattr(features, "load_features", Mock(return_value=extract))
    return features.load_features


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing is most of a review's time."""
    monkeypatch.setattr(page, "_chart", lambda *_, **__: None)


@pytest.fixture
def start(tmp_path):
    monitors = []

    def start(a=DARK, b=LIGHT, step=0, **more):
        held_out = {"a": a, "b": b}
        monitors.append(
            Monitor(tmp_path, title="<run>", held_out=held_out, step=step, progress=Mock(Progress), **more)
        )
        return monitors[-1]

    yield start
    for monitor in monitors:
        monitor.close()


def advance(monitor, step, generators=GOOD, **losses):
    """Log 300 steps and review."""
    for logged in range(step - 300, step, 100):
        monitor.log(logged + 100, (logged + 100) / 10, HEALTHY | losses)
    return monitor.review(step, 10**6, generators, "cpu")


def warnings(monitor):
    return [call.args[0].partition(":")[0] for call in monitor.progress.warn.call_args_list]


def report(monitor):
    return (monitor.folder / "report.html").read_text()


def test_a_review_writes_everything_and_draws_no_random_numbers(start, tmp_path):
    def random_state():
        return random.getstate(), repr(np.random.get_state()[1:3]), torch.get_rng_state().tolist()

    before, monitor = random_state(), start()
    advance(monitor, 2000)
    assert random_state() == before

    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert rows[-2] == {"step": 2000, "seconds": 200, **HEALTHY}
    assert {"step", "seconds", "kid", "diversity_ab", "brightness_ba", "recent_cycle_a"} <= rows[-1].keys()
    sheet = np.asarray(Image.open(tmp_path / "samples/step-00002000-ab.jpg"), int)
    for row, expected in enumerate([DARK[0], DARK[0] + 100, DARK[0]]):
        assert np.abs(sheet[row * (128 + GAP) :, LABEL_WIDTH:][:128:4, :128:4] - expected).mean() < 4
    html = report(monitor)
    assert "&lt;run&gt;" in html
    assert "No sign of" in html
    assert (
        html.count('src="data:image/jpeg') == html.count('src="data:image/svg') == html.count("src=") / 2 == 2
    )


def test_kid_prefers_the_better_model_and_real_features_are_computed_once(start, load_features, no_charts):
    monitor = start()
    assert abs(advance(monitor, 300)) < advance(monitor, 600, SAME) / 20
    assert load_features.call_count == 1
    assert load_features.return_value.call_count == 2 + 2 * 2


def test_without_the_weights_training_goes_on_with_one_note(start, load_features, no_charts):
    load_features.side_effect = UnavailableError("There is no network.")
    monitor = start()
    assert [advance(monitor, 300), advance(monitor, 600)] == [None, None]
    assert load_features.call_count == monitor.progress.note.call_count == 1
    assert "There is no network." in report(monitor)


def test_one_picture_and_unlike_channels(start, load_features, make_weights):
    generators = {
        direction: TorchBackend(make_weights(ResnetSpec(in_channels=i, out_channels=o, width=4, blocks=1)))
        for direction, i, o in [("ab", 1, 3), ("ba", 3, 1)]
    }
    monitor = start(a=mosaics(0, 1, channels=1), b=mosaics(1, 1))
    assert monitor.review(0, 10, generators, "cpu") is None
    assert not load_features.called
    assert "needs 10 held-out pictures" in report(monitor)


@pytest.mark.parametrize(
    ("generators", "losses", "expected"),
    [
        ({"ab": lambda x: LIGHT[[0] * len(x)] + x // 64}, {}, "Mode collapse, A to B"),
        ({"ba": lambda x: DARK[x[:, 0, 0, 0] % 3]}, {}, "Mode collapse, B to A"),
        ({}, {"discriminator_b": 0.003, "gan_ab": 0.99}, "The discriminator of B has won"),
        ({}, {"cycle_a": 0.3}, "The cycle loss of A stays high"),
        ({"ab": np.invert}, {}, "Inverted colours, A to B"),
    ],
)
def test_each_fault_is_named_once_and_shown_while_it_holds(start, no_charts, generators, losses, expected):
    monitor = start()
    for step in 900, 1200, 1500:
        advance(monitor, step, GOOD | generators, **losses)
        assert warnings(monitor) == ([expected] if step > 1000 else [])
    monitor.close()

    resumed = start(step=1500)
    advance(resumed, 1800, GOOD | generators, **losses)
    assert not warnings(resumed)
    assert escape(expected) in report(resumed)
    advance(resumed, 3000)
    assert escape(expected) not in report(resumed)


@pytest.mark.parametrize(
    ("a", "b", "generators"),
    [
        pytest.param(DARK, LIGHT, GOOD, id="colour"),
        pytest.param(marks(0), marks(1), SAME, id="light on black"),
        pytest.param(marks(0), 255 - marks(1), NEGATIVE, id="one domain is the other's negative"),
        pytest.param(DARK[[0, 1] * 6], LIGHT, GOOD, id="repeated frames"),
        pytest.param(DARK // 30, LIGHT // 30, SAME, id="faint"),
        pytest.param(DARK * 0, LIGHT * 0, SAME, id="blank"),
    ],
)
def test_a_healthy_run_gets_no_warning(start, no_charts, a, b, generators):
    monitor = start(a, b)
    advance(monitor, 300, {"ab": np.zeros_like, "ba": np.invert}, cycle_a=0.9, discriminator_a=0.01)
    advance(monitor, 1000, generators, cycle_a=0.08, cycle_b=0.08)
    assert not warnings(monitor)


@pytest.mark.parametrize(
    ("generator", "expected"),
    [
        (GOOD["ab"], []),
        (lambda x: np.roll(x, (16, 16), (1, 2)), ["Translations have lost their inputs' layout, A to B"]),
        (np.invert, ["Inverted colours, A to B"]),
        (np.zeros_like, ["Mode collapse, A to B", "Translations have lost their inputs' layout, A to B"]),
    ],
)
def test_a_one_way_run_is_told_of_its_own_remedy(start, no_charts, generator, expected):
    monitor = start()
    monitor.log(1000, 1, {"likeness_a": 0.8, "discriminator_b": 0.15})
    monitor.review(1000, 1000, {"ab": generator}, "cpu")
    assert warnings(monitor) == expected
    assert report(monitor).count("likeness_weight") == len(expected)
    assert "cycle" not in report(monitor).partition("Samples")[0]


def test_report_does_not_rule_out_a_collapse_that_it_cannot_measure(start, no_charts):
    monitor = start(b=LIGHT[:1])
    advance(monitor, 1000)
    assert "Mode collapse cannot be detected" in report(monitor)
    assert "No sign of" not in report(monitor)


def test_a_short_run_of_large_batches_is_judged_by_its_later_half(start, no_charts):
    monitor = start(marks(0), marks(1), batch_size=32)
    monitor.log(100, 1, HEALTHY | {"cycle_a": 0.9})
    monitor.log(320, 2, HEALTHY)
    monitor.review(320, 320, {"ab": np.copy, "ba": np.invert}, "cpu")
    assert warnings(monitor) == ["Inverted colours, B to A"]


def test_a_trained_generator_passes_and_its_negative_does_not(start, no_charts, real_data, tmp_path):
    from cyclegan_export.prepare.find import find_model

    weights = find_model(real_data / "weights/horse2zebra-compressed/latest_net_G.pth", runs=tmp_path).path
    trained = TorchBackend(weights)
    folders = (sorted((real_data / "horse2zebra" / name).iterdir())[:6] for name in ("testA", "testB"))
    monitor = start(
        *(np.stack([read_picture(p, scale=Scale(128)).pixels for p in paths]) for paths in folders)
    )
    advance(monitor, 1000, {"ab": trained, "ba": np.copy})
    assert not warnings(monitor)
    advance(monitor, 2000, {"ab": lambda x: 255 - trained(x), "ba": np.copy})
    assert warnings(monitor) == ["Inverted colours, A to B"]


def test_the_report_does_not_grow_with_the_run(start, monkeypatch):
    monkeypatch.setattr(monitor_module, "find_spec", lambda name: None)
    monitor, sizes = start(), []
    noise = iter(np.random.default_rng(0).random(20_000).tolist())
    for steps in range(50, 20_001, 50), range(20_050, 1_000_001, 50):
        for step in steps:
            monitor.log(step, step, {"cycle_a": next(noise) / 10})
        monitor.review(step, 10**6, GOOD, "cpu")
        sizes.append(len(report(monitor).partition("Losses")[2].partition("Earlier samples")[0]))
    assert sizes[1] < 1.2 * sizes[0]


def test_samples_are_thinned_evenly_and_later_ones_go_on_resume(tmp_path):
    samples = Samples(tmp_path, 0)
    for step in range(1, 301):
        samples.add(step, "ab", DARK[0])
    steps = sorted(int(path.name.split("-")[1]) for path in tmp_path.iterdir())
    assert (len(steps), steps[0], steps[-1]) == (MOST_GRID_STEPS, 1, 300)
    assert np.diff(steps).max() <= 2 * 300 / MOST_GRID_STEPS
    Samples(tmp_path, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000001-ab.jpg"]


def test_tensorboard_forgets_what_a_resume_repeats(start, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for resumed_at, steps in (0, [1, 2, 3]), (1, [2]):
        monitor = start(step=resumed_at)
        for step in steps:
            monitor.log(step, step, {"cycle_a": resumed_at})
        monitor.close()
        for path in tmp_path.glob("tensorboard/events.*"):  # Names made within one second sort anyhow.
            path.rename(path.with_name(f"{resumed_at}.tfevents"))
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/cycle_a")
    assert [(event.step, event.value) for event in events] == [(1, 0), (2, 1)]
