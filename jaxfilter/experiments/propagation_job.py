"""The experiment that carries a prior forward without data."""

import numpy as np

from .. import plot
from ..distributions import Trajectories
from ..inference import propagate
from .builders import build
from .config import Config
from .jobs import Outcome, SeriesJob


class PropagationJob(SeriesJob):
    def __init__(self, config: Config) -> None:
        assert config.method is not None and config.propagate is not None
        super().__init__(config, [config.method])
        self.method, self.labels = build(config.method, "filter"), config.propagate.labels

    def run(self) -> Outcome:
        (ys, ts, _), t0 = self.data, self.config.t0
        result = propagate(self.method, self.model, len(ys), ts=ts, t0=t0, key=self.key)
        arrays = self._series(result).drop_vars(["observations", "log_likelihoods"])
        figures = {"estimate": plot.estimate(result, ts=ts, labels=self.labels)}
        if isinstance(last := result.state.carry, Trajectories):
            figures["dispersion"] = plot.dispersion(last, self.labels)
            arrays["last_points"] = ["point", "component"], np.asarray(last.points)
            arrays["last_weights"] = "point", np.asarray(last.weights)
            arrays["last_log_density"] = "point", np.asarray(last.log_density)
        lines = [f"  {'At the last row':<28}{'mean':>14}{'std':>14}"]
        for k, (mean, var) in enumerate(zip(result.mean[-1], result.var[-1], strict=True)):
            name = self.labels[k] if k < len(self.labels) else f"x[{k}]"
            lines.append(f"  {name:<28}{float(mean):>14.6g}{float(var) ** 0.5:>14.6g}")
        return Outcome({}, arrays, figures, "\n".join(lines))
