"""Whether each gene's fit can be trusted."""

import pandas as pd
import xarray as xr

from bayes_cts.inference.result import require_result

COLUMNS = (
    *("converged", "status", "r_hat", "ess_bulk", "ess_tail", "mcse", "divergences"),
    *("max_depth_hits", "bfmi", "draws", "prior", "message"),
)


def diagnose(idata: xr.DataTree) -> pd.DataFrame:
    """A row for each gene, with the worst value over its parameters of each of ArviZ's diagnostics."""
    require_result(idata)
    return idata["diagnostics"].to_dataset().to_dataframe()[list(COLUMNS)]
