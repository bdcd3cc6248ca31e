"""PyMC distributions whose log density and gradient come from one Numba kernel."""
