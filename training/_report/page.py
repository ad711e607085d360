"""The report's HTML. Every piece of text from the run passes through `_text`."""

import html
import math
from collections.abc import Iterable, Iterator
from typing import Any

from training._report.chart import COLOURS, chart
from training._report.pace import Plot, return_plots, speed_panels, verdict
from training._report.record import Panel, RunRecord
from training._text import figure, printable, with_unit

_LONGEST_TEXT = 20_000

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6575; --line: #dde1e8;
  --paper: #fff; --bad: #b3261e }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --soft: #9aa4b5; --line: #363d4a;
  --paper: #171b22; --bad: #ff8a80 } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1120px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: .2rem } h2 { margin-top: 2rem; font-size: 1.2rem }
.charts { display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
figure { margin: 0; padding: .8rem; border: 1px solid var(--line); border-radius: 6px;
  break-inside: avoid }
figcaption { font-weight: 600; margin-bottom: .3rem }
svg { width: 100%; overflow: visible } svg text { font-size: 12px; fill: var(--soft) }
polyline, .cross { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round }
circle { fill: currentColor } .grid { stroke: var(--line) } .axis { stroke: var(--soft) }
.best { stroke: var(--soft); stroke-dasharray: 4 4 }
.c0 { color: #2a7fd4 } .c1 { color: #e0730b } .c2 { color: #109e73 }
.c3 { color: #c05fa5 } .c4 { color: #a08c00 } .c5 { color: #7f8794 }
table { border-collapse: collapse } figure table { width: 100%; font-size: 13px }
th, td { padding: .2rem 1.5rem .2rem 0; text-align: left; vertical-align: top;
  border-top: 1px solid var(--line); white-space: pre-wrap }
th { font-weight: 500; color: var(--soft); min-width: 4em }
figure th, figure td + td { white-space: nowrap; padding-right: .6rem }
.empty { color: var(--soft) } .bad { color: var(--bad) }
details { padding: .4rem 0; border-top: 1px solid var(--line) } summary { cursor: pointer }
pre { white-space: pre-wrap; font-size: 13px }
"""


def render(run: RunRecord) -> str:
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{_text(run.name)}: run report</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{_text(run.name)}</h1>\n<p>{_text(_summary(run))}</p>",
        *(f'<p class="bad">{_text(note)}</p>' for note in run.notes),
        *_charts(run),
        *_failures(run),
        *_settings(run),
        "</body>\n</html>\n",
    ]
    return "\n".join(lines)


def _text(value: object) -> str:
    text = str(value)
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} [...] {text[-_LONGEST_TEXT // 2 :]}"
    return html.escape("\n".join(map(printable, text.split("\n"))))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _summary(run: RunRecord) -> str:
    text = f"{_counted(len(run.epochs), 'epoch')}, "
    text += f"{_counted(run.failure_count, 'recorded failure')}."
    if best := run.best:
        value = f"{figure(best.value)} {best.unit}".rstrip()
        text += f" Best {best.loader} {best.metric}: {value}, in epoch {best.epoch} (dashed line)."
    return text


def _charts(run: RunRecord) -> Iterator[str]:
    if not run.epochs:
        yield '<h2>Curves</h2>\n<p class="empty">No epoch has been completed.</p>'
        return
    returns = [_against(plot, run) for plot in return_plots(run)]
    curves = _section("Curves", (_by_epoch(panel, run) for panel in run.panels))
    speeds = (_by_epoch(panel, run, from_zero=True) for panel in speed_panels(run))
    speed = _section("Speed", speeds, verdict(run))
    yield from (_section("Return", returns), speed, curves) if returns else (curves, speed)


def _section(title: str, figures: Iterable[str], remark: str = "") -> str:
    heading = f"<h2>{title}</h2>" + (f"\n<p>{_text(remark)}</p>" if remark else "")
    return "\n".join([heading, '<div class="charts">', *figures, "</div>"])


def _by_epoch(panel: Panel, run: RunRecord, *, from_zero: bool = False) -> str:
    best = run.best.epoch if run.best else None
    svg = chart(run.epochs, list(panel.series.values()), best, from_zero=from_zero)
    return _figure(panel, svg)


def _against(plot: Plot, run: RunRecord) -> str:
    known = sorted((place, row) for row, place in enumerate(plot.places) if place is not None)
    series = [[values[row] for _, row in known] for values in plot.panel.series.values()]
    best = plot.places[run.epochs.index(run.best.epoch)] if run.best else None
    svg = chart([place for place, _ in known], series, best, plot.axis)
    return _figure(plot.panel, svg, f" against {plot.axis}")


def _figure(panel: Panel, svg: str, against: str = "") -> str:
    caption = f"<figcaption>{_text(with_unit(panel.metric, panel.unit))}{against}</figcaption>"
    return "\n".join([f"<figure>{caption}", svg, *_legend(panel), "</figure>"])


def _legend(panel: Panel) -> Iterator[str]:
    yield "<table><tr><th></th><th>last</th><th>lowest</th><th>highest</th></tr>"
    for index, (loader, values) in enumerate(panel.series.items()):
        present = [value for value in values if value is not None]
        finite = list(filter(math.isfinite, present))
        name = f'<span class="c{index % COLOURS}">&#9632;</span> {_text(loader)}'
        if lost := len(present) - len(finite):
            name += f' <span class="bad">&times; {lost:,} NaN or infinite</span>'
        figures = (values[-1], min(finite, default=None), max(finite, default=None))
        yield f"<tr><td>{name}</td>{''.join(f'<td>{figure(x)}</td>' for x in figures)}</tr>"
    yield "</table>"


def _failures(run: RunRecord) -> Iterator[str]:
    yield "<h2>Failures</h2>"
    if not run.failure_count:
        yield '<p class="empty">None recorded.</p>'
    elif hidden := run.failure_count - len(run.failures):
        yield f"<p>These are the first and the last. errors.jsonl has {hidden:,} more.</p>"
    last_epoch = run.epochs[-1] if run.epochs else 0
    yield from (_failure(record, last_epoch) for record in run.failures)


def _failure(record: dict[str, Any], last_epoch: int) -> str:
    keys = ("epoch", "loader", "step", "rank")
    place = ", ".join(f"{key} {record[key]}" for key in keys if record.get(key) is not None)
    if record.get("skipped"):
        outcome, is_open = "Skipped", False
    elif isinstance(epoch := record.get("epoch"), int) and 0 < epoch <= last_epoch:
        outcome, is_open = "Ended an earlier attempt", False
    else:
        outcome, is_open = '<span class="bad">Ended the run</span>', True
    cause = f"{record.get('error', 'Error')}: {record.get('message', '')}"
    short = cause if len(cause) <= 300 else cause[:300] + "..."
    return (
        f"<details{' open' if is_open else ''}>"
        f"<summary><b>{outcome}</b> ({_text(place)}) {_text(short)}</summary>"
        f"<pre>{_text(record.get('traceback', cause))}</pre></details>"
    )


def _settings(run: RunRecord) -> Iterator[str]:
    yield "<h2>Settings</h2>"
    if not run.settings:
        yield '<p class="empty">None recorded.</p>'
        return
    yield "<table>"
    for key, value in run.settings.items():
        yield f"<tr><th>{_text(key)}</th><td>{_text(value)}</td></tr>"
    yield "</table>"
