"""`evaluate`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oddlens.cli.options import Device, Encoding, Model, MonitorName, OutFolder, Overwrite, tell


class Track(StrEnum):
    anomaly = "anomaly"
    obstacle = "obstacle"


def evaluate(
    data: Annotated[Path, Argument(metavar="DATA", help="A labelled set, or with --unknown any normal pictures.")],
    out: OutFolder,
    monitor: MonitorName = "road",
    model: Model = None,
    unknown: Annotated[
        list[Path] | None, Option(metavar="SET", help="Rank DATA's normals against this set's unknowns. Repeatable.")
    ] = None,
    hold_out: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Count this class of DATA as unknown. Repeatable.")
    ] = None,
    encoding: Encoding = None,
    score: Annotated[
        list[str] | None, Option(metavar="NAME", help="Compare these scores instead of the monitor's. Repeatable.")
    ] = None,
    fit: Annotated[Path | None, Option(metavar="NORMAL", help="Fit the scores on these normal images first.")] = None,
    member: Annotated[
        list[str] | None, Option(metavar="SPEC", help="Another model for an ensemble with the monitor's. Repeatable.")
    ] = None,
    mc_dropout: Annotated[list[int] | None, Option(metavar="PASSES", help="Add MC dropout. Repeatable.")] = None,
    odin: Annotated[bool, Option("--odin", help="Add ODIN.")] = False,
    temperatures: Annotated[
        Path | None, Option(metavar="LABELLED", help="Fit temperature scaling on this set, and measure its ECE.")
    ] = None,
    track: Annotated[Track | None, Option(help="Add this SegmentMeIfYouCan track's object metrics.")] = None,
    submission: Annotated[
        str | None, Option(metavar="METHOD", help="Write the track's submission files instead of a report.")
    ] = None,
    pdf: Annotated[bool, Option("--pdf", help="Save the figures as PDF too.")] = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Measure how well scores find the unknown, and write results.json and report.html."""
    from oddlens import evaluation, report
    from oddlens.loading import load

    track_name, held = track and track.value, hold_out or ()
    report.refuse_output(out, overwrite or submission is not None)
    watcher = load(monitor, model, device=device)
    if score or fit:
        watcher = evaluation.with_scores(watcher, score or (), fit, encoding=encoding, hold_out=held)
    if submission is not None:
        tell(f"Saved {evaluation.write_submission(watcher, data, out, submission, track_name, overwrite=overwrite)}")
        return
    baselines: list[evaluation.Baseline] = [evaluation.Ensemble.around(watcher, member)] if member else []
    baselines += [evaluation.MCDropout(watcher, passes) for passes in mc_dropout or ()]
    baselines += [evaluation.ODIN(watcher)] if odin else []
    scalers = None
    if temperatures:
        scalers = evaluation.fit_temperatures(watcher, temperatures, encoding=encoding, hold_out=held)
    found = evaluation.evaluate(
        watcher,
        data,
        unknown or (),
        encoding=encoding,
        hold_out=held,
        baselines=baselines,
        temperatures=scalers,
        track=track_name,
    )
    found.results["monitor"] = Path(monitor).name
    title = f"{Path(monitor).name} on {found.results['data']['name']}"
    page = report.write_report(found, out, title=title, pdf=pdf, overwrite=overwrite)
    tell(f"{report.main_table(found.results)}\nReport: {page}")
