"""Writes a run's curves and result as JSON, as TensorBoard logs and as a plot, on rank 0."""

from dataclasses import asdict
from typing import Any

from megatron_dynemb.files import replacing
from megatron_dynemb.recipes.run.folder import RunFolder, read_json, write_json
from megatron_dynemb.recipes.run.recipe import Evaluation
from megatron_dynemb.recipes.run.reports.board import Board
from megatron_dynemb.recipes.run.reports.table_counts import TableCounts
from megatron_dynemb.recipes.run.settings import RecipeError

VERSION = 1


def record_test(folder: RunFolder, evaluation: Evaluation) -> None:
    """Gives a finished run the result of a test that its export has taken."""
    entries = read_json(folder.metrics)
    result = {"split": "test", "step": entries["steps"], **asdict(evaluation)}
    write_json(folder.metrics, entries | {"result": result})


class Curves:
    """Continues the saved curves from step `done`. A resumed run repeats any later steps."""

    def __init__(self, folder: RunFolder, *, done: int, steps: int) -> None:
        self._folder, self._steps = folder, steps
        self._points: dict[str, list[dict[str, Any]]] = {"training": [], "validation": []}
        self._result: dict[str, Any] | None = None
        self._tables: TableCounts | None = None
        if done and folder.metrics.exists():
            saved = read_json(folder.metrics)
            try:
                for name, points in self._points.items():
                    points.extend(point for point in saved[name] if point["step"] <= done)
            except (KeyError, TypeError):
                raise RecipeError(f"{str(folder.metrics)!r} is damaged: delete it") from None
            self._result = saved.get("result")
        self._board = Board(folder.path / "tensorboard", first_step=done + 1)

    def add(self, curve: str, step: int, values: dict[str, float]) -> None:
        """`curve` is "training" or "validation"."""
        points = self._points[curve]
        if points and points[-1]["step"] == step:
            points.pop()
        points.append({"step": step, **values})
        self._log(curve, step, values)

    def finish(self, split: str, evaluation: Evaluation | None, steps: int, kept: int) -> None:
        """Records the result of a run of that many steps, whose model is that of step `kept`."""
        self._steps = steps
        if evaluation is None:
            return
        self._result = {"split": split, "step": kept, **asdict(evaluation)}
        own = next(iter(evaluation.scores.values()))
        if split == "validation" and kept == steps:
            self.add(split, kept, own)
        elif split == "test":
            self._log(split, steps, own)

    def count_tables(self, counts: TableCounts) -> None:
        self._tables = counts

    def write(self) -> None:
        entries = {"version": VERSION, "steps": self._steps, "result": self._result}
        write_json(self._folder.metrics, entries | {"tables": self._tables, **self._points})
        self._board.flush()

    def plot(self) -> None:
        from matplotlib.figure import Figure  # It takes a second to load, on this rank alone.

        training, validation = self._points["training"], self._points["validation"]
        panels = [("loss", training, ["loss"]), ("gradient norm", training, ["grad_norm"])]
        if validation:
            panels.append(("validation", validation, [n for n in validation[-1] if n != "step"]))
        figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
        for axes, (title, points, names) in zip(
            figure.subplots(ncols=len(panels)), panels, strict=True
        ):
            for name in names:
                known = [point for point in points if name in point]
                axes.plot([p["step"] for p in known], [p[name] for p in known], ".-", label=name)
            axes.set(title=title, xlabel="step")
            axes.grid(alpha=0.3)
            if points is validation:
                axes.legend()
        with replacing(self._folder.path / "curves.png") as draft:
            figure.savefig(draft, format="png")

    def close(self) -> None:
        self._board.close()

    def _log(self, curve: str, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._board.add(f"{curve}/{name}", value, step)
