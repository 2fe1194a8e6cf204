"""From the groups' sums to the table of estimators and the grid of GAE lambda and batch size."""

import numpy as np
import xarray as xr

from varkit.episodes.streams import Streams
from varkit.probes.compare.batches import Episodes, OwnSums
from varkit.probes.compare.moments import Moments, signed_root
from varkit.probes.compare.replicates import BatchSums, ComparisonSums, Replication
from varkit.stats.estimate import Estimate, declare_never_negative
from varkit.stats.jackknife import at_most_one, interval, positive_interval, totals

GROUPS = 50
VARIANCE = "reward^2"
SQUARES = ("variance", "bias2", "bias_share", "mse", "off_axis_bias2", "rescaled_variance", "noise_scale")
NEVER_NEGATIVE = (
    *SQUARES,
    *(f"gae_{name}" for name in SQUARES),
    *(f"change_{name}" for name in (*SQUARES, "variance_ratio")),
    *("gae_variance_share", "variance_ratio", "own_variance", "own_episode_variance"),
    *("gradient_norm2", "baseline_error"),
)


def comparison_dataset(design: Replication, sums: ComparisonSums, batches: np.ndarray) -> xr.Dataset:
    """`batches` is the grid of batch sizes in steps; without any, there is no grid."""
    measured = sums.measured
    replicates = totals(measured.gradients.batches)
    batch_steps = totals(measured.steps) / replicates
    folds = np.array([needs.folds or np.nan for needs in design.needs])
    with np.errstate(all="ignore"):  # A ratio that the data cannot give is NaN or unbounded.
        rows = Moments.controlled(measured.gradients, measured.control, bool(design.sketch))
        variables = columns(rows, ("estimator",), "") | _differences(rows) | _details(measured, folds)
        variables |= {
            "noise_scale": _noise_scale(rows, ("estimator",), batch_steps),
            "gradient_norm2": rows.g2_interval()[0].variable(
                "squared norm of the true batch gradient", VARIANCE
            ),
            "episode_return": interval(totals(measured.episode_return) / replicates).variable(
                "mean undiscounted return", "reward"
            ),
            "episode_length": interval(batch_steps / design.episodes).variable(
                "mean episode length", "steps"
            ),
        }
        result = xr.Dataset(
            variables, {"estimator": list(design.estimators), "versus": list(design.estimators)}
        )
        result = result.assign_coords(
            folds=("estimator", folds, {"long_name": "K, where the estimator has one"})
        )
        if sums.own:
            result = result.assign(_own_batches(design, sums.own, measured.control, batches))
    return declare_never_negative(result, NEVER_NEGATIVE)


def _own_batches(
    design: Replication, sums: OwnSums, control: np.ndarray | None, batches: np.ndarray
) -> xr.Dataset:
    """All that rests on the agent's own batches."""
    own, signals, steps = design.own, design.signals, totals(sums.steps)
    length, batch_steps = steps / totals(sums.episodes), steps / totals(sums.grid.batches)
    if own and control is not None:  # The grid's batches hold the measured episodes too.
        control = control * design.episodes / (own.steps if isinstance(own, Streams) else own.count)
    moments = Moments.controlled(sums.grid, control, bool(design.sketch))
    result, variance = xr.Dataset(), None
    if isinstance(own, Streams):
        if sums.run:
            variance = Moments.of(sums.run, bool(design.sketch)).variance[:, 0]
        elif "agent" in signals.critics:
            variance = moments.variance[:, 1 + signals.gae_lambdas.index(design.subject.gae_lambda)]
        # Like the rows of estimators, the grid is that of an episode's summed gradient.
        moments = moments.scaled(length)
    elif own and own.estimator and sums.run:
        variance = Moments.of(sums.run, bool(design.sketch)).variance[:, 0]
        # The number of episodes came from a rough mean length, which is now known better.
        wanted = Episodes.of_run(own.estimator, design.subject.agent.batch_steps or 1, length[0])
        variance *= own.count / wanted.count
    if len(batches):
        grid = moments.select(slice(1, None), len(signals.critics), len(signals.gae_lambdas), 1)
        result = _grid(design, grid, moments.variance[:, 0], batch_steps, batches)
    result["episode_length"] = interval(length).variable("mean episode length", "steps")
    if variance is not None:
        text = "variance of the agent's own batch gradient, the mean over its steps"
        result["own_variance"] = positive_interval(variance).variable(text, VARIANCE)
        text = "the same, in the units of an episode's summed gradient"
        result["own_episode_variance"] = positive_interval(variance * length**2).variable(text, VARIANCE)
    return result


def columns(moments: Moments, dims: tuple[str, ...], prefix: str) -> dict[str, xr.DataArray]:
    found = {
        "variance": (positive_interval(moments.variance), "variance of the batch gradient", VARIANCE),
        "bias2": (moments.bias2_interval(), "squared bias", VARIANCE),
        "bias_share": (moments.bias_share_interval(), "squared bias as a fraction of the MSE", "1"),
        "mse": (moments.mse_interval(), "mean squared error", VARIANCE),
        "slope": (moments.slope_interval(), "slope of the mean along the true gradient", "1"),
        "off_axis_bias2": (moments.off_axis_interval(), "squared bias across the true gradient", VARIANCE),
        "rescaled_variance": (moments.rescaled_interval(), "variance after dividing by the slope", VARIANCE),
        "cosine": (moments.cosine_interval(), "cosine with the true gradient", "1"),
    }
    shape = moments.variance.shape[1:]
    return {
        prefix + name: x.map(lambda v: np.broadcast_to(v, shape)).variable(text, units, *dims)
        for name, (x, text, units) in found.items()
    }


def _noise_scale(moments: Moments, dims: tuple[str, ...], batch_steps: np.ndarray) -> xr.DataArray:
    per_step = moments.with_variance_times(batch_steps.reshape(-1, *[1] * (moments.variance.ndim - 1)))
    stats = per_step.noise_scale_interval().map(lambda x: x.reshape(x.shape[: len(dims)]))
    return stats.variable("batch at which the variance equals the squared mean", "steps", *dims)


def _differences(rows: Moments) -> dict[str, xr.DataArray]:
    """Each row less each other row. Both come from the same batches, so most of their noise cancels."""
    columns = {"variance": rows.variance, "bias2": rows.bias2, "mse": rows.mse}
    columns |= {"rescaled_variance": rows.rescaled_variance, "cosine": signed_root(rows.cosine2)}
    variables = {}
    for name, x in columns.items():
        stats = interval(x[:, :, None] - x[:, None, :])
        if name in ("rescaled_variance", "cosine"):
            stats = rows.if_resolved(stats)
        units = "1" if name == "cosine" else VARIANCE
        variables[f"{name}_difference"] = stats.variable(
            f"{name} of `estimator` less that of `versus`", units, "estimator", "versus"
        )
    ratio = positive_interval(rows.variance[:, :, None] / rows.variance[:, None, :])
    variables["variance_ratio"] = ratio.variable(
        "variance of `estimator` over that of `versus`", "1", "estimator", "versus"
    )
    return variables


def _details(sums: BatchSums, folds: np.ndarray) -> dict[str, xr.DataArray]:
    total, replicates = sums.details.map(totals), totals(sums.gradients.batches)
    cosine = total.cosine / total.cosines
    columns = {
        "baseline_error": (
            total.error / total.error_steps,
            "held-out mean squared error of the baseline",
            VARIANCE,
        ),
        "fit_seconds": (total.seconds / replicates[:, None], "time to fit and weigh one batch", "s"),
        "fold_cosine": (cosine, "mean Fisher cosine between the folds' natural steps", "1"),
        "kl_fraction": (
            1 / folds + (1 - 1 / folds) * cosine,
            "predicted KL of parameter averaging, over the limit",
            "1",
        ),
    }
    return {
        name: interval(x).variable(text, units, "estimator") for name, (x, text, units) in columns.items()
    }


def _removed(error: np.ndarray, growth: np.ndarray, own: int) -> Estimate:
    """The fraction of the error at the first critic and the `own` lambda that each cell saves."""
    base = error[:, :1, own : own + 1]
    ratio, size = error / base, np.abs(base[0])
    rise, fall = np.abs(ratio[0]) * growth[:1, own : own + 1] / size, growth / size
    rise[0, own] = fall[0, own] = 0
    return at_most_one(interval(1 - ratio, rise, fall))


def _grid(
    design: Replication, grid: Moments, unbaselined: np.ndarray, batch_steps: np.ndarray, batches: np.ndarray
) -> xr.Dataset:
    """Another size is the mean of several independent batches: the variance falls, and the bias stays."""
    dims, own = ("critic", "gae_lambda", "batch"), design.signals.gae_lambdas.index(design.subject.gae_lambda)
    sized = grid.with_variance_times(batch_steps[:, None, None, None] / batches)
    variables = columns(sized, dims, "gae_") | {"gae_noise_scale": _noise_scale(grid, dims[:2], batch_steps)}
    variables["gae_own_cosine"] = sized.own_cosine_interval().variable("cosine with its own mean", "1", *dims)
    left = positive_interval(grid.variance[..., 0] / unbaselined[:, None, None])
    variables["gae_variance_removed"] = Estimate(
        1 - left.value, left.se, 1 - left.high, 1 - left.low
    ).variable("fraction of the variance without a baseline that is removed", "1", *dims[:2])
    variables["gae_variance_share"] = sized.variance_share_interval().variable(
        "variance as a fraction of the mean squared error", "1", *dims
    )
    for name, x, growth, text in (
        ("mse", sized.mse, sized.bias2_growth, "mean squared error"),
        ("direction", 1 - sized.cosine2, sized.sine2_growth, "squared sine with the true gradient"),
    ):
        stats = _removed(x, growth, own)
        stats = grid.if_resolved(stats) if name == "direction" else stats
        variables[f"gae_{name}_removed"] = stats.variable(
            f"fraction of the {text} removed, from the agent's own critic and lambda", "1", *dims
        )
    coords = {
        "critic": list(design.signals.critics),
        "gae_lambda": list(design.signals.gae_lambdas),
        "batch": ("batch", batches, {"long_name": "batch size", "units": "steps"}),
    }
    return xr.Dataset(variables, coords)
