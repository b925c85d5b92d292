"""Reports: one HTML file with its charts inside, which needs nothing else."""

import io
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvfork.files.replacement import Replacement


def write_page(path: Path, package: str, **values: object) -> None:
    """Fill in the `report.html` of `package`. Values are escaped, unless it marks them safe."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(package).joinpath("report.html").read_text("utf-8"))
    page = template.render(**values)
    with Replacement(path) as new:
        new.path.write_text(page, "utf-8", errors="backslashreplace")
        new.seal()
        new.commit()


def chart_svg(draw: Callable[[Axes], None], x_label: str, y_label: str, width: float = 3.6) -> str:
    """No text of the user's goes into a chart, so the page may take the markup as it is."""
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": x_label}):
        figure = Figure(figsize=(width, 2.9), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_ylim(bottom=min(0.0, axes.dataLim.ymin))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
        axes.set_axisbelow(True)
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, columnspacing=1
        )
        out = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(out, format="svg", metadata=metadata)
    return "<svg" + out.getvalue().partition("<svg")[2]
