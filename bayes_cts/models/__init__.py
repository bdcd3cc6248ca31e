"""The models, their priors and their likelihoods."""
