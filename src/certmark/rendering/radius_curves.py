"""`plot_radii`: the certified radius against the top class's probability."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from certmark.noise import parse_noise
from certmark.rendering.plots import norm_text, save_figure
from certmark.settings import job
from certmark.settings.smoothing import PlotRadiiSettings
from certmark.smoothing.proofs import ideal_radius, require_ball

_PROBABILITIES = np.append(np.linspace(0.5, 0.98, 97), np.linspace(0.981, 0.999, 19))


@job(PlotRadiiSettings)
def plot_radii(settings: PlotRadiiSettings) -> Path:
    """A panel for each norm, with a curve for each noise."""
    path, norms, dim = Path(settings.out), settings.norms, settings.dim
    parsed = [*map(parse_noise, settings.noises)]
    figure = Figure(figsize=(4 * len(norms), 3.8), layout="constrained")
    for number, norm in enumerate(norms, 1):
        require_ball(norm, dim)
        axes = figure.add_subplot(1, len(norms), number)
        for noise in parsed:
            radii = [ideal_radius(noise, norm, dim, each)[0] for each in _PROBABILITIES]
            axes.plot(_PROBABILITIES, radii, label=str(noise))
        axes.set(title=f"{norm_text(norm)}, d = {dim:,}", xlabel="top-class probability")
        axes.set(xlim=(0.5, 1), ylim=(0, None))
    figure.axes[0].set_ylabel("certified radius")
    figure.axes[0].legend(loc="upper left", fontsize="small")
    save_figure(path, figure)
    return path
