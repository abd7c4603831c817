"""Every slot name."""

from __future__ import annotations

FORMAT_VERSION = 1


class Keys:
    """The slots of the fit stored under one `key_added`. Tables go inside `uns[key]`."""

    def __init__(self, key: str) -> None:
        if not isinstance(key, str) or not key or "/" in key:
            raise ValueError(f"The key must be text without '/', which files can't hold, not {key!r}.")
        self.uns = key
        self.selection = f"{key}_selection"
        """In `uns`. It compares several fits, so it outlives each of them."""
        self.stamp = f"{key}_id"
        """In each modality's `uns`: which fit wrote its `var`. A modality and its MuData may both have been fitted."""
        # obsm
        self.scores = f"X_{key}"
        self.scaled = f"X_{key}_scaled"
        self.variance = f"{key}_variance"
        self.observed = f"{key}_observed"
        self.size_factors = f"{key}_size_factors"
        self.projections = f"{key}_projections"
        self.adjusted = f"X_{key}_adjusted"
        self.class_probabilities = f"{key}_class_probs"
        # obs
        self.latent_class = f"{key}_class"
        self.class_entropy = f"{key}_class_entropy"
        # varm
        self.loadings = f"{key}_loadings"
        self.donor_effects = f"{key}_donor_effects"
        self.donor_loadings = f"{key}_donor_loadings"
        self.loadings_se = f"{key}_loadings_se"
        # var
        self.psi = f"{key}_psi"
        self.psi_se = f"{key}_psi_se"
        self.donor_var = f"{key}_donor_var"
        self.sample_var = f"{key}_sample_var"
        self.mean = f"{key}_mean"
        self.used = f"{key}_used"
        self.index = f"{key}_index"

    def by_slot(self) -> dict[str, list[str]]:
        """List all that a fit and its derived results may write, so that a new fit can clear them."""
        of_cells = [self.scores, self.scaled, self.variance, self.observed, self.size_factors, self.projections]
        return {
            "obsm": [*of_cells, self.adjusted, self.class_probabilities],
            "obs": [self.latent_class, self.class_entropy],
            "varm": [self.loadings, self.donor_effects, self.donor_loadings, self.loadings_se],
            "var": [self.psi, self.psi_se, self.donor_var, self.sample_var, self.mean, self.used, self.index],
            "uns": [f"{self.latent_class}_colors"],
        }
