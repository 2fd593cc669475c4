"""What the service tells of a model: the names that requests use, its scores, and a report.

A bundle's manifest and `report.html` hold parts of the training data: items, ids, categories,
ranges and file names. So only the fields that are named here leave the service.
"""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from seqserve.evaluate.summary import Summary, compare_graphs, summarize_scores
from seqserve.kinds import describe_signature
from seqserve.runtime.bundle import REPORT, Bundle, Manifest

from .messages import Message
from .pages import FRESH, Models, Open

PUBLIC_CONTRACT = {
    *("labels", "thresholds", "temperature", "embedding_width"),
    *("channels", "min_steps", "max_steps", "step_limit", "window", "per_step", "sample_rate"),
    *("max_tokens", "prompts", "default_prompt", "height", "width"),
    *("columns", "context", "horizon", "season", "frequency", "quantiles", "family", "blend"),
}
# A report shows names from a bundle, so it runs no script and has no access to the service.
REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"

router = APIRouter()


class CanarySummary(Message):
    version: str
    share: float = Field(description="Of the requests that name no version.")


class HeldVersion(Message):
    version: str
    reason: str


class ModelSummary(Message):
    name: str
    version: str
    task: str = Field(description="The kind of model, such as classifier or forecaster.")
    route: str = Field(description="Its main route.")
    routes: list[str] = Field(description="Every route that it answers.")
    field: str = Field(description="The request field that holds its items.")
    loaded: bool = Field(description="Whether it is in this worker's memory now.")
    device: str
    precision: str
    reason: str = Field(description="Why it runs on this device at this precision.")
    kernels: bool = Field(description="Whether the native kernels are in use.")
    created: str
    chosen: Literal["newest", "promoted"] = Field(description="Why this version answers.")
    canary: CanarySummary | None
    held: list[HeldVersion] = Field(description="Newer versions that wait for `seqserve promote`.")


class ModelList(Message):
    models: list[ModelSummary]


class ModelDetails(ModelSummary):
    versions: list[str] = Field(description="On disk; a request may name any.")
    contract: dict[str, Any] = Field(description="Its labels or channels, and its lengths.")
    scores: dict[str, Any] | None = Field(description="Of this graph, on validation data.")
    example: dict[str, Any] = Field(description="A made-up request body that it answers.")
    live: dict[str, dict[str, Any]] | None = Field(
        description="With --record, by version: the live scores, the `pairs` of answers and "
        "actuals behind them, `baselines`, `validation`, and a forecaster's `by_step`."
    )
    limits: dict[str, int] = Field(description="The most `items` and bytes in one request.")


@router.get("/models", tags=["Models"], response_model=ModelList)
async def list_models(registry: Models) -> dict[str, Any]:
    """The version of each model that answers by default."""
    return {"models": [each.describe() for each in registry.current.values()]}


@router.get("/models/{name}", tags=["Models"], response_model=ModelDetails)
async def describe_model(
    name: str, registry: Models, gateway: Open, version: str | None = None
) -> dict[str, Any]:
    """What a model takes, how well it scored, and a made-up request that it answers.

    `version` describes another version than the served one. `chosen`, `canary`, `held` and `live`
    stay those of the model.
    """
    served = registry.find_named(name)
    listing = await registry.find_version(served, version)
    manifest, summary = listing.manifest, served.describe() | listing.summarize()
    by_graph = {(graph.device, graph.precision): graph.scores for graph in manifest.graphs}
    scores = by_graph.get((summary["device"], summary["precision"]))
    record, settings = gateway.record, gateway.settings
    return summary | {
        "versions": registry.list_versions(name),
        "contract": select_public_contract(manifest.contract),
        "scores": scores and select_public_scores(scores),
        "example": listing.make_request() | ({"version": version} if version else {}),
        "live": record.describe_live(served) if record else None,
        "limits": {
            "items": settings.max_items,
            "json_bytes": settings.body_limit(table=False),
            "table_bytes": settings.body_limit(table=True),
        },
    }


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


# The report


STYLE = """
:root { color-scheme: light dark; }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; font: 15px/1.5 system-ui, sans-serif; }
h1, p, td { overflow-wrap: anywhere; }
h1 + p { font-size: 1.25rem; }
small { display: block; font-weight: 400; opacity: 0.75; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 6px 16px 6px 0; text-align: left; vertical-align: top; }
tr + tr { border-top: 1px solid #8884; }
#scores td { white-space: nowrap; }
"""


@router.get("/models/{name}/report", tags=["Models"], response_class=HTMLResponse)
async def report(name: str, registry: Models) -> Response:
    """The served version's inputs and scores, as a page. It holds no training data."""
    page = render_report(registry.find_named(name).bundle)
    return HTMLResponse(page, headers={"content-security-policy": REPORT_POLICY} | FRESH)


def render_report(bundle: Bundle) -> str:
    """Writes a page with a verdict, the validation scores, the model's inputs and its graphs."""
    manifest, facts = bundle.manifest, describe_signature(bundle)
    title, scores = escape(f"{bundle.name}, version {bundle.version}"), manifest.validation_scores
    summary = summarize_scores(scores or {}, sparse=bool(manifest.contract.get("sparse")))
    default = f"The default on a CPU is {manifest.precision}: {manifest.precision_reason}."
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><link rel="icon" href="data:,">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>",
        f"<p>{escape(summary.verdict)}</p>",
        render_scores(summary) if summary.rows else "",
        "<h2>Inputs and answers</h2>",
        render_table([name.capitalize(), fact] for name, fact in facts.items()),
        "<h2>fp32 against INT8</h2>",
        f"<p>fp32 has the exact weights, and INT8 faster, rounded ones. {escape(default)}</p>",
        render_graphs(manifest, summary) if summary.rows else "",
        f"<p>Exported {escape(manifest.created)} by {escape(manifest.producer)}.",
        f"Charts and mistakes show training data, so only the bundle's {REPORT} has them.</p>",
    ]
    return "\n".join([*parts, "</html>"])


def render_scores(summary: Summary) -> str:
    rows = (
        f"<tr><th>{row.name}<small>{escape(row.meaning)}</small></th>"
        f"<td>{row.own}</td><td>{row.baseline}</td></tr>"
        for row in summary.rows
    )
    return (
        f'<h2>Validation scores</h2><p>{escape(summary.basis)}</p><table id="scores">'
        f"<tr><th>Score</th><th>This model</th><th>Baseline</th></tr>{''.join(rows)}</table>"
    )


def render_graphs(manifest: Manifest, summary: Summary) -> str:
    fp32, *others = manifest.graphs
    lead = f"{summary.rows[0].name} against fp32: "
    return render_table(
        [f"{each.device} {each.precision}", lead + compare_graphs(each, fp32, summary.key)]
        for each in others
        if each.scores
    )


def render_table(rows: Iterable[list[str]]) -> str:
    lines = (f"<tr><th>{escape(name)}</th><td>{escape(cell)}</td></tr>" for name, cell in rows)
    return f"<table>{''.join(lines)}</table>"
