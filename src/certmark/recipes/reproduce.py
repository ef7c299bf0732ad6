"""`reproduce`: one table or figure of a paper, with the paper's numbers beside ours."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from certmark.devices import choose_device
from certmark.errors import InputError
from certmark.files import check_output, has_content, output, write_atomically
from certmark.progress import duration_text, log
from certmark.recipes.catalogue import RECIPES
from certmark.recipes.datasets import Data
from certmark.recipes.estimate import estimate
from certmark.recipes.lab import Job, Lab, in_order
from certmark.recipes.presentation import as_markdown, save_plot
from certmark.recipes.recipe import Claim, Measured, Recipe, Row, Table, Unmeasured
from certmark.recipes.result import DOES_NOT_HOLD, HOLDS, NOT_TESTED, ReproduceResult, Verdict
from certmark.recipes.scales import MEANINGS, PAPER, SCALES, Scale, for_trial
from certmark.recipes.training_jobs import OneStep, Trained
from certmark.settings import job
from certmark.settings.evaluation import ReproduceSettings

_A_STEP = 16  # images


@job(ReproduceSettings)
def reproduce(settings: ReproduceSettings) -> ReproduceResult:
    """Run a recipe, and write its JSON, its table and any plot under `out`.

    `data` is a folder that holds the standard sets under their names; without it they are
    downloaded. Recipes with one `out` share their models, and a killed one resumes. A `trial`
    takes a few steps of everything, in a folder of its own, and judges nothing. With `estimate`,
    only `seconds`, `queries` and `megabytes` are worked out.
    """
    name, scale, trial, data = settings.name, settings.scale, settings.trial, settings.data
    if name not in RECIPES:
        raise InputError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
    choose_device(settings.device)
    recipe, folder = RECIPES[name], Path(settings.out) / (f"{scale}-trial" if trial else scale)
    suffixes = ".json", ".md", *([".png"] if recipe.plot else [])
    files = tuple(check_output(folder / f"{name}{suffix}") for suffix in suffixes)
    sizes = for_trial(SCALES[scale]) if trial else SCALES[scale]
    lab = Lab(folder / "work", None if data is None else Path(data), settings.device)

    steps = _one_step_each(recipe, SCALES[scale]) if trial else []
    jobs = lab.unfinished([*steps, *recipe.jobs(sizes)])
    seconds = (cost := estimate(jobs, lab, trains=settings.estimate)).seconds
    log.info("%s: %d jobs to do, in roughly %s", name, len(jobs), duration_text(seconds))
    shrunk = tuple(_shrunk(recipe, sizes))
    result = ReproduceResult(
        name, recipe.title, scale, trial, recipe.measures, shrunk, seconds, recipe.columns
    )
    if settings.estimate:
        return replace(result, seconds=seconds, queries=cost.queries, megabytes=cost.megabytes)
    # With nothing left to do, the table that is there can be made again from the work that is kept.
    ours = (
        not jobs
        and has_content(files[0])
        and f'"name": "{name}"'.encode() in files[0].read_bytes()[:64]
    )
    with ExitStack() as held:
        for file in files:
            held.enter_context(output(file, overwrite=settings.overwrite or ours))
        for number, each in enumerate(jobs, 1):
            log.info("Job %d of %d: %s", number, len(jobs), lab.folder(each).name)
            lab.run(each)
        rows = tuple(_measure(row, recipe, lab) for row in recipe.rows(sizes))
        claims = tuple(judge(each, Table(rows), scale) for each in recipe.claims if not trial)
        result = replace(result, rows=rows, claims=claims, files=files)
        content = json.dumps(asdict(result), default=str, ensure_ascii=False, indent=1)
        write_atomically(files[0], content.encode())
        write_atomically(files[1], as_markdown(result).encode())
        if recipe.plot:
            save_plot(files[2], result, recipe.plot)
    return result


def judge(claim: Claim, table: Table, scale: str) -> Verdict:
    try:
        ours, holds = claim.judge(table)
    except Unmeasured:
        ours, holds = "not measured", None
    if claim.needs_paper_scale and scale != "paper":
        holds = None
    verdict = NOT_TESTED if holds is None else HOLDS if holds else DOES_NOT_HOLD
    rule = claim.rule + "; judged only at paper scale" * claim.needs_paper_scale
    return Verdict(claim.text, claim.paper, ours, verdict, rule)


def _measure(row: Row, recipe: Recipe, lab: Lab) -> Measured:
    figures = [lab.figures(job) for job in row.jobs]
    refusals = [each["refused"] for each in figures if "refused" in each]
    if refusals or not figures:
        return Measured(row.labels, {}, row.paper, (*refusals, "not run at this scale")[0])
    ours = row.read(figures)
    shown = {each: ours.get(each) for each in recipe.columns}
    return Measured(row.labels, shown, row.paper, ours.get("note"))


def _one_step_each(recipe: Recipe, scale: Scale) -> list[Job]:
    """For the networks that a trial replaces, on images of the size that they would get."""
    trained = (job for job in in_order(recipe.jobs(scale)) if isinstance(job, Trained))
    return [
        OneStep(
            Data(job.data.name, classes=2, train=_A_STEP, test=_A_STEP, side=job.data.side),
            job.arch,
        )
        for job in trained
    ]


def _shrunk(recipe: Recipe, scale: Scale) -> Iterator[str]:
    """The settings that would change this recipe's jobs if they were the paper's."""
    jobs = recipe.jobs(scale)
    for name, meaning in MEANINGS.items():
        ours, theirs = getattr(scale, name), getattr(PAPER, name)
        if recipe.jobs(replace(scale, **{name: theirs})) != jobs:
            yield f"{meaning}: {_in_words(ours)}, in place of {_in_words(theirs)}"


def _in_words(setting: object) -> str:
    if isinstance(setting, Mapping):
        named = (
            name if used in PAPER.networks else f"{used} for {name}"
            for name, used in setting.items()
        )
        return ", ".join(named)
    if isinstance(setting, tuple):
        return ", ".join(map(str, setting))
    return (
        "all" if setting is None else f"{setting:,}" if isinstance(setting, int) else str(setting)
    )
