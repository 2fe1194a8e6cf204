"""A meter's tables."""

import xarray as xr

from varkit.results import store
from varkit.results.formatting import number, show
from varkit.results.series import each_policy, is_over_training
from varkit.results.tables import Table

PAIRED = {
    "variance_ratio": "variance, other over first",
    "slope": "slope, other along first",
    "difference_norm2": "distance^2 of the means",
}


def tables(result: xr.Dataset) -> list[Table]:
    title = f"Noise in the gradient of {store.settings_of(result)['unit']}"
    columns = {
        "variance": "variance",
        "gradient_norm2": "|g|^2",
        "noise_scale": f"noise scale ({result['noise_scale'].attrs['units']})",
    }
    if is_over_training(result):
        rows = [
            [*(number(float(x[name])) for name in ("first_step", "train_steps", "calls"))]
            + [show(x[name]) for name in columns]
            for x in each_policy(result)
        ]
        return [Table(title, ["from step", "to step", "calls", *columns.values()], rows)]
    calls, batch = int(result.attrs["calls"]), number(result.attrs["batch"])
    found = [_by_block(f"{title}, from {calls:,} call{'s' * (calls != 1)} of {batch}", result, columns)]
    if "variance_ratio" in result:
        verdict = "differ" if result.attrs["means_differ"] else "are not shown to differ"
        others = {f"other_{name}": text for name, text in columns.items()}
        found.append(_by_block("The other losses", result, others))
        found.append(_by_block(f"The two, paired: their means {verdict}", result, PAIRED))
    return found


def _by_block(title: str, result: xr.Dataset, columns: dict[str, str]) -> Table:
    blocks = result["block"].values.tolist() if result.sizes["block"] > 1 else []
    rows = [
        [block, *(show(result[f"{name}_by_block"].sel(block=block)) for name in columns)] for block in blocks
    ]
    return Table(title, ["block", *columns.values()], [["all", *(show(result[x]) for x in columns)], *rows])
