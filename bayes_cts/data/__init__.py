"""Studies, references, formulas and file readers. Nothing here imports PyMC."""
