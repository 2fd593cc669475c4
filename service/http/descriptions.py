"""What the service tells of a model: the names that requests use, its scores, and a report.

A bundle's manifest and `report.html` hold parts of the training data: items, ids, categories,
ranges and file names. So only the fields that are named here leave the service.
"""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from seqserve.kinds import describe_signature
from seqserve.runtime.bundle import REPORT, Bundle

PUBLIC_CONTRACT = {
    *("labels", "thresholds", "temperature", "embedding_width"),
    *("channels", "min_steps", "max_steps", "step_limit", "window", "per_step", "sample_rate"),
    *("max_tokens", "prompts", "default_prompt", "height", "width"),
    *("columns", "context", "horizon", "season", "frequency", "quantiles", "family", "blend"),
}
STYLE = """
:root { color-scheme: light dark; }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; font: 15px/1.5 system-ui, sans-serif; }
h1, p { overflow-wrap: anywhere; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 16px 4px 0; text-align: left; border-top: 1px solid #8884; }
"""


def select_public_contract(contract: Mapping[str, Any]) -> dict[str, Any]:
    public = {key: value for key, value in contract.items() if key in PUBLIC_CONTRACT}
    if tuning := contract.get("tuning"):
        public["tuning"] = select_public_contract(tuning)
    return public


def select_public_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the numbers. Notes and lists may name a series, a label or a file."""
    return {
        key: select_public_scores(value) if isinstance(value, dict) else value
        for key, value in scores.items()
        if not isinstance(value, str | list)
    }


def render_report(bundle: Bundle) -> str:
    """A page with the model's inputs, its validation scores and those of each graph."""
    manifest, facts = bundle.manifest, describe_signature(bundle)
    title = escape(f"{bundle.name}, version {bundle.version}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><link rel="icon" href="data:,">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>",
        f"<p>Exported {escape(manifest.created)} by {escape(manifest.producer)}.</p>",
        render_table([name.capitalize(), fact] for name, fact in facts.items()),
    ]
    if scores := manifest.validation_scores:
        baselines = {f"{name} (baseline)": own for name, own in scores.get("baselines", {}).items()}
        parts += ["<h2>Validation scores</h2>", render_scores({"this model": scores} | baselines)]
    else:
        parts += ["<p>It was checked on built-in probes, so it has no scores.</p>"]
    default = f"The default on a CPU is {manifest.precision}: {manifest.precision_reason}."
    parts += ["<h2>fp32 against INT8</h2>", f"<p>{escape(default)}</p>"]
    graphs = {f"{g.device} {g.precision}": g.scores for g in manifest.graphs if g.scores}
    if graphs:
        note = "The final weights may have trained on these items, so compare only the columns."
        parts += [f"<p>{note}</p>", render_scores(graphs)]
    more = f"Charts and mistakes show training data, so only the bundle's {REPORT} has them."
    return "\n".join([*parts, f"<p>{more}</p></html>"])


def render_scores(columns: Mapping[str, Mapping[str, Any]]) -> str:
    """A table with a row for each number that the first column has."""
    first = next(iter(columns.values()))
    names = [name for name, value in first.items() if type(value) in (int, float)]
    rows = ([name, *(format_score(each.get(name)) for each in columns.values())] for name in names)
    return render_table([["", *columns], *rows])


def format_score(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else ""


def render_table(rows: Iterable[list[str]]) -> str:
    lines = (
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for name, *cells in rows
    )
    return f"<div><table>{''.join(lines)}</table></div>"
