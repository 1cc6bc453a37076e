"""Write `report.html`, a self-contained page that has no scripts and needs no network."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from nni_compress.experiment.folder import recorded
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.report import plots
from nni_compress.experiment.report.comparison import TITLES, comparison_rows, remarks, show
from nni_compress.experiment.spec import SOURCES
from nni_compress.support.extras import require
from nni_compress.support.files import write_text


def write_report(result: Spec, spec: Spec, path: Path) -> None:
    jinja = require("jinja2", extra="report", purpose="it")
    source = (Path(__file__).parent / "template.html").read_text(encoding="utf-8")
    template = jinja.Template(source, autoescape=True, undefined=jinja.StrictUndefined)
    after = {layer["name"]: layer for layer in result["layers"]["compressed"]}
    page = template.render(
        name=path.resolve().parent.name,
        result=result,
        rows=comparison_rows(result),
        remarks=remarks(result),
        show=partial(show, result=result),
        titles=TITLES,
        layers=[(layer, after.get(layer["name"], layer)) for layer in result["layers"]["dense"]],
        notes=[
            (s["stage"], *note) for s in result["stages"] for note in s.get("notes", {}).items()
        ],
        searches=[
            (stage, plots.budgets(stage) if stage["neighbours"] else None)
            for stage in result["stages"]
            if stage.get("contributions") or stage.get("neighbours")
        ],
        over_time=plots.over_time(result),
        trials=plots.trials(result) if "search" in result else None,
        experiment=recorded(spec),
        model=next(Path(spec["model"][key]).name for key in SOURCES if key in spec["model"]),
    )
    write_text(path, page)
