"""A comparison's tables."""

import xarray as xr

from varkit.results.comparable import row_label, unbiased_rows, unitless_rows
from varkit.results.formatting import bias_in_words, counted, number, show, show_mse, show_ratio, to_resolve
from varkit.results.series import each_policy, is_over_training
from varkit.results.store import settings_of
from varkit.results.tables import Table, overview, unresolved

UNBIASED_CELLS = {"bias2": "0 (unbiased)", "off_axis_bias2": "0 (unbiased)", "slope": "1 (unbiased)"}
CHANGE_COLUMNS = {
    "change_variance_ratio": "variance ratio",
    "change_slope": "slope",
    "step_gain": "step gain",
    "step_gain_ratio": "step gain ratio",
}


def tables(result: xr.Dataset) -> list[Table]:
    if "estimator" not in result.dims:  # That of a gSDE agent.
        policies = each_policy(result) if is_over_training(result) else [result]
        return [
            overview(x, ["variance of its own batch's mean gradient", show(x["own_variance"])])
            for x in policies
        ]
    if is_over_training(result):
        return _over_training(result)
    rows, steps = [["|g|^2", show(result["gradient_norm2"])]], result.attrs["simulator_steps"]
    rows.append(["the rows' batch", counted(settings_of(result)["episodes"], "whole episode")])
    if "k_baseline" in result.attrs:
        rows.append(["baseline of the rows K", result.attrs["k_baseline"]])
    if "own_variance" in result:
        rows.append(["the agent's own batch", result.attrs["batches"]])
        rows.append(_own_variance(result))
    cells = {"|g|^2, which slopes and cosines need": result["gradient_norm2"]}
    found = [*_estimators(result), *_biases(result, steps)]
    if "step_gain" in result:
        title = "Changes of the agent's own estimator, on its own batches"
        found.append(Table(title, ["change", *CHANGE_COLUMNS.values()], _changes(result)))
        cells["the standard's step gain, which its ratios need"] = result["step_gain"].sel(change="standard")
    return [*found, overview(result, *rows), *unresolved(cells, steps)]


def _own_variance(result: xr.Dataset) -> list[str]:
    """In the units of the rows. An earlier release's result has it only for the mean over steps."""
    if "own_episode_variance" not in result:
        return ["its variance, over the squared episode length", show(result["own_variance"])]
    units = " (no units)" if result["own_variance"].attrs.get("units") == "1" else ""
    return [f"its variance{units}", show(result["own_episode_variance"])]


def _cell(result: xr.Dataset, column: str, name: str) -> str:
    """A row without units has no error in reward^2. Its variance has those units once it is rescaled."""
    if column in UNBIASED_CELLS and name in unbiased_rows(result["bias2"]):
        return UNBIASED_CELLS[column]
    if name in unitless_rows(result["variance"]) and column in ("variance", "bias2", "mse", "off_axis_bias2"):
        return "-"
    if column == "rescaled_variance" and name in unbiased_rows(result["bias2"]):
        column = "variance"
    if column == "mse":
        return show_mse(*(result[x].sel(estimator=name) for x in ("mse", "variance")))
    return _shown(result[column].sel(estimator=name))


def _shown(cell: xr.DataArray) -> str:
    return show_ratio(cell) if str(cell.name).endswith(("slope", "_ratio")) else show(cell)


def _biases(result: xr.Dataset, steps: int) -> list[Table]:
    """Of the rows that may have one."""
    rows, known = [], {*unbiased_rows(result["bias2"]), *unitless_rows(result["variance"])}
    for name in result["estimator"].values.tolist() if "bias_share" in result else ():
        if name not in known:
            row = result.sel(estimator=name)
            rows.append([name, bias_in_words(row["bias_share"]), to_resolve(row["bias2"], steps)])
    return (
        [Table("Squared bias against MSE", ["estimator", "found", "if it is as estimated"], rows)]
        if rows
        else []
    )


def _changes(result: xr.Dataset) -> list[list[str]]:
    names = result["change"].values.tolist()
    return [[name, *(_shown(result[x].sel(change=name)) for x in CHANGE_COLUMNS)] for name in names]


def _estimators(result: xr.Dataset) -> list[Table]:
    groups = {
        "Error of the batch gradient": {
            "variance": "variance",
            "bias2": "bias^2",
            "mse": "MSE",
            "slope": "slope",
        },
        "Its direction": {
            "off_axis_bias2": "off-axis bias^2",
            "rescaled_variance": "rescaled variance",
            "cosine": "cosine",
        },
        "Baselines and batch": {
            "baseline_error": "held-out error",
            "fit_seconds": "fit (s)",
            "fold_cosine": "fold cosine",
            "noise_scale": "noise scale (steps)",
        },
    }
    names, unitless, found = result["estimator"].values.tolist(), unitless_rows(result["variance"]), []
    for title, columns in groups.items():
        rows = [[row_label(x, unitless), *(_cell(result, c, x) for c in columns)] for x in names]
        found.append(Table(title, ["estimator", *columns.values()], rows))
    return found


def _over_training(result: xr.Dataset) -> list[Table]:
    policies, unitless = each_policy(result), unitless_rows(result["variance"])
    rows = [
        [
            number(float(x["train_steps"])),
            row_label(name, unitless),
            *(_cell(x, c, name) for c in ("variance", "bias2", "slope")),
        ]
        for x in policies
        for name in result["estimator"].values.tolist()
    ]
    header = ["steps", "estimator", "variance", "bias^2", "slope"]
    tables = [Table("The batch gradient over training", header, rows)]
    if "own_variance" in result:
        own = [[number(float(x["train_steps"])), _own_variance(x)[1]] for x in policies]
        tables.append(Table("The agent's own batch", ["steps", _own_variance(policies[0])[0]], own))
    if "step_gain" in result:
        rows = [[number(float(x["train_steps"])), *row] for x in policies for row in _changes(x)]
        tables.append(
            Table("The step gain over training", ["steps", "change", *CHANGE_COLUMNS.values()], rows)
        )
    return tables
