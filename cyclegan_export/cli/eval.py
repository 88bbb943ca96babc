"""`cgx eval`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cyclegan_export.cli import options
from cyclegan_export.cli.console import console, print_json, progress_bar, say
from cyclegan_export.errors import CheckError, DeviceMemoryError

if TYPE_CHECKING:
    from cyclegan_export.quality.features import FeatureKind

TITLE_PREFIX = "Evaluation on "


@click.command("eval")
@click.argument("data", type=options.PATH)
@options.model
@click.option(
    "--features",
    "kind",
    type=click.Choice(["dinov2", "inception"]),
    default="dinov2",
    show_default=True,
    help="The network that compares pictures. inception gives the standard FID of papers.",
)
@click.option("--extra", type=options.PATH, metavar="DIR", help="Other pictures to try, in each direction.")
@click.option(
    "--report",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE.html",
    help="Where the sample sheet goes.  [default: eval.html in the run, else here]",
)
@options.include
@options.exclude
@options.device
@options.runs
@options.as_json
def command(
    data: Path,
    model: str | None,
    kind: "FeatureKind",
    extra: Path | None,
    report: Path | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    device: str,
    runs: Path,
    as_json: bool,
) -> None:
    """Score a model on DATA/testA and DATA/testB.

    It also writes a page of samples, with the model's worst pictures.

    \b
    Example:
      cgx eval ./horse2zebra --model horse2zebra/best --extra ./my-photos
    """
    from cyclegan_export.models.card import serialize_scale
    from cyclegan_export.prepare.find import find_directions
    from cyclegan_export.prepare.plan import Job
    from cyclegan_export.prepare.target import choose_target
    from cyclegan_export.prepare.translator import open_translator
    from cyclegan_export.quality import features
    from cyclegan_export.quality.evaluate import Evaluation, list_at_least, list_test_pictures, make_trials
    from cyclegan_export.quality.sheet import sheet, table
    from cyclegan_export.report import check_report_path

    paths = list_test_pictures(data, include, exclude)
    extra_paths = list_at_least(1, extra, include, exclude) if extra else []
    choose_target("auto", device, "auto")
    with progress_bar("pictures") as progress:
        models = find_directions(model, runs=runs, progress=progress)
        first = next(iter(models.values()))
        report = report or (first.run or Path()) / "eval.html"
        check_report_path(report, TITLE_PREFIX)
        job = Job(pictures=sum(map(len, paths.values())), in_turn=True)
        translators = {
            direction: open_translator(found, device=device, job=job, progress=progress)
            for direction, found in models.items()
        }
        used = next(iter(translators.values()))
        scale = first.scale
        side = "width" if scale and scale.side == "width" else "short side"
        summary = (
            f"Model {first.name}, {used.backend} on {used.device}, {used.precision}, "
            f"{f'{side} {scale.pixels}' if scale else 'native size'}, {kind} features."
        )
        say(summary)
        extract = features.load_features(kind, device, progress)
        trials = make_trials(models, translators, paths)
        evaluation = Evaluation(trials, paths, extract, extra_paths, progress)
        try:
            results = {direction: evaluation.score(direction) for direction in models}
            for path, reason in evaluation.unreadable.items():
                progress.warn(f"Left out {path}: {reason}.")
            sheet(f"{TITLE_PREFIX}{data.resolve().name}", summary, evaluation, results).save(report)
        except (DeviceMemoryError, OSError) as error:
            raise CheckError(f"The evaluation stopped: {error}") from error

    if as_json:
        print_json(
            {
                "model": first.name,
                "features": kind,
                "scale": serialize_scale(scale),
                **{str(direction): result.to_dict() for direction, result in results.items()},
                "unreadable": {str(path): reason for path, reason in evaluation.unreadable.items()},
                "report": report,
            }
        )
    else:
        header, rows = table(results)
        from rich.table import Table

        figures = Table(*header, box=None, pad_edge=False)
        for row in rows:
            figures.add_row(*row)
        console().print(figures)
    say(f"The sample sheet is {report}")
    if evaluation.unreadable:
        raise SystemExit(1)
