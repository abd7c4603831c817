"""Every slot name."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

Slots: TypeAlias = dict[str, list[str]]
"""Names by the attribute that holds them, such as `"obsm"`."""

CLASSES = "latent_classes"
UNCERTAINTY = "uncertainty"
DIAGNOSTICS = "diagnostics"
DEFAULT_RESULTS = {
    "associations": "associate",
    "invariance": "invariance",
    "predictive_check": "predictive_check",
    CLASSES: "latent_classes",
    UNCERTAINTY: "uncertainty",
    DIAGNOSTICS: "diagnose",
}
"""The tool that stores each entry of `uns[key]` by default."""
DIAGNOSTIC_DETAILS = (
    "diagnostic_parts",
    "feature_diagnostics",
    "donor_diagnostics",
    "residual_correlation",
    "diagnostics_params",
)


def checked_key(key: str) -> str:
    """Refuse a key that a file couldn't hold."""
    if not isinstance(key, str) or "/" in key or "\\" in key or key.strip(".") == "":
        raise ValueError(f"The key must be text without '/', which files can't hold, not {key!r}.")
    return key


class ClassKeys(NamedTuple):
    """The slots of one set of latent classes."""

    label: str
    entropy: str
    probabilities: str
    embedding: str
    fingerprint: str

    def slots(self) -> Slots:
        return {"obs": [self.label, self.entropy], "obsm": [self.probabilities, self.embedding, self.fingerprint]}


def class_keys(label: str) -> ClassKeys:
    return ClassKeys(label, f"{label}_entropy", f"{label}_probs", f"X_{label}_adjusted", f"{label}_fingerprint")


class ErrorKeys(NamedTuple):
    """The slots of one set of standard errors."""

    loadings: str
    psi: str


class Keys:
    """The slots of the fit stored under one `key_added`. The tools' tables go inside `uns[key]`."""

    def __init__(self, key: str) -> None:
        self.uns = checked_key(key)
        self.selection = f"{key}_selection"
        """In `uns`. It compares several fits, so it outlives each of them."""
        self.stamp = f"{key}_id"
        """In each modality's `uns`: which fit wrote its `var`."""
        # obsm
        self.scores = f"X_{key}"
        self.scaled = f"X_{key}_scaled"
        self.variance = f"{key}_variance"
        self.observed = f"{key}_observed"
        self.size_factors = f"{key}_size_factors"
        self.projections = f"{key}_projections"
        self.fingerprint = f"{key}_fingerprint"
        # varm
        self.loadings = f"{key}_loadings"
        self.sign_probability = f"{key}_sign_probability"
        self.donor_effects = f"{key}_donor_effects"
        self.donor_loadings = f"{key}_donor_loadings"
        # var
        self.psi = f"{key}_psi"
        self.donor_var = f"{key}_donor_var"
        self.sample_var = f"{key}_sample_var"
        self.mean = f"{key}_mean"
        self.used = f"{key}_used"
        self.index = f"{key}_index"

    def of_every_fit(self) -> Slots:
        return {
            "obsm": [self.scores, self.scaled, self.variance, self.observed, self.projections, self.fingerprint],
            "varm": [self.loadings, self.donor_effects],
            "var": [self.psi, self.donor_var, self.mean, self.used, self.index],
        }

    def of_some_fits(self) -> Slots:
        varm = [self.sign_probability, self.donor_loadings]
        return {"obsm": [self.size_factors], "varm": varm, "var": [self.sample_var]}

    def beside_scores(self) -> list[str]:
        """Name the entries of `obsm` that are no embedding."""
        classes = self.classes()
        of_fit = [self.variance, self.observed, self.size_factors, self.projections, self.fingerprint]
        return [*of_fit, classes.probabilities, classes.fingerprint]

    def classes(self, key_added: str = CLASSES) -> ClassKeys:
        if key_added != CLASSES:
            return class_keys(key_added)
        return class_keys(f"{self.uns}_class")._replace(embedding=f"X_{self.uns}_adjusted")

    def errors(self, key_added: str = UNCERTAINTY) -> ErrorKeys:
        prefix = self.uns if key_added == UNCERTAINTY else key_added
        return ErrorKeys(f"{prefix}_loadings_se", f"{prefix}_psi_se")


def detail_name(key_added: str, detail: str) -> str:
    """Name one of the entries that `tl.diagnose` stores beside its table."""
    return detail if key_added == DIAGNOSTICS else f"{key_added}_{detail}"
