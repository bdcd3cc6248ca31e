"""Cell-type fractions from bulk expression and a reference. One estimator a file."""
