# Fit each table by maximum likelihood, and write the figures to expected.json. Run it in this folder.
suppressPackageStartupMessages(library(lavaan))
options(warn = 2) # A variance below zero, or a fit that didn't converge, is no reference.

X <- paste0("x", 1:9)
Y <- paste0("y", 1:6)

# A factor with free, labelled loadings. Two factors with the same `label` have equal loadings.
measured_by <- function(factor, features, label = factor) {
  paste(factor, "=~", paste0(label, "_", features, "*", features, collapse = " + "))
}

# Free factors are identified by leaving the first k - 1 features out of factor k.
free_factors <- function(prefix, features, n_factors) {
  sapply(seq_len(n_factors), function(k) {
    measured_by(paste0(prefix, k), features[k:length(features)], label = paste0("loading", k))
  })
}

variances <- function(names) paste(names, "~~", names)
unit_variances <- function(names) paste0(names, " ~~ 1*", names)
covariances <- function(names) if (length(names) > 1) combn(names, 2, paste, collapse = " ~~ ")
intercepts <- function(features) paste(features, "~ 1")

one_level <- function(factors, ...) c(..., unit_variances(factors), variances(X), intercepts(X))

# mufactor's model: cells (level 1) and donors (level 2) have the same loadings, and donors have offsets too.
two_levels <- function(features, n_factors, of_cells = NULL, of_donors = NULL) {
  cell_factors <- paste0("cell", seq_len(n_factors))
  donor_factors <- paste0("donor", seq_len(n_factors))
  c(
    "level: 1",
    free_factors("cell", features, n_factors), unit_variances(cell_factors), variances(features), of_cells,
    "level: 2",
    free_factors("donor", features, n_factors), variances(donor_factors), covariances(donor_factors),
    variances(features), intercepts(features), of_donors
  )
}

fit_table <- function(file, model, ...) {
  table <- read.csv(file)
  cluster <- if ("cluster" %in% names(table)) "cluster"
  fit <- lavaan(paste(model, collapse = "\n"), table, cluster = cluster, auto.fix.first = FALSE, ...)
  stopifnot(lavInspect(fit, "converged"))
  fit
}

# The figures that no rotation changes. `extra` reads more from the labelled coefficients.
case <- function(file, features, n_factors, model, extra = function(estimates) list(), ...) {
  fit <- fit_table(file, model, ...)
  matrices <- lavInspect(fit, "est")
  has_donors <- "within" %in% names(matrices)
  estimates <- parameterEstimates(fit, se = FALSE)
  level <- if (has_donors) estimates$level else 1
  variances_at <- function(wanted) {
    rows <- estimates[estimates$op == "~~" & estimates$lhs == estimates$rhs & level == wanted, ]
    rows$est[match(features, rows$lhs)]
  }

  within <- if (has_donors) matrices$within else matrices
  factors <- grep("^cell", colnames(within$lambda), value = TRUE)
  # Once a feature is regressed on a covariate, lavaan keeps its loadings among the regressions.
  paths <- if (all(features %in% rownames(within$beta))) within$beta else within$lambda
  loadings <- paths[features, factors, drop = FALSE]
  figures <- list(
    file = file,
    features = features,
    n_factors = n_factors,
    log_likelihood = as.numeric(logLik(fit)),
    psi = variances_at(1),
    common_covariance = unname(loadings %*% within$psi[factors, factors] %*% t(loadings))
  )
  if (has_donors) figures$donor_variance <- variances_at(2)
  c(figures, extra(coef(fit)))
}

varimax_loadings <- function(estimates) {
  fit <- factanal(read.csv("cells.csv"), 3, rotation = "none", control = list(opt = list(factr = 1e3)))
  rotated <- unclass(varimax(loadings(fit), eps = 1e-12)$loadings)
  rotated <- rotated[, order(-colSums(rotated^2))]
  list(varimax_standardised_loadings = unname(sweep(rotated, 2, sign(colSums(rotated)), "*")))
}

feature_slopes <- function(estimates) list(slopes_x1 = unname(estimates[paste0(Y, "~x1")]))

# The factor's sign is the one that makes its loadings positive.
latent_slopes <- function(estimates) {
  direction <- sign(estimates[["loading1_y1"]])
  list(slope_x1 = direction * estimates[["slope_x1"]], slope_w1 = direction * estimates[["slope_w1"]])
}

link <- function(estimates) list(covariance_x7_x8 = estimates[["x7~~x8"]])

factors <- paste0("cell", 1:3)
# x1 and x4 come first, as they measure different factors and so fix the axes well.
unrestricted <- one_level(factors, free_factors("cell", X[c(1, 4, 2:3, 5:9)], 3))
programs <- one_level(
  factors,
  measured_by("cell1", X[1:3]), measured_by("cell2", X[4:6]), measured_by("cell3", X[7:9]), covariances(factors)
)
# A covariate that is named at level 1 only isn't split into two parts, so one slope acts within and between donors.
covariates <- two_levels(Y, 2, of_cells = paste(Y, "~ x1"))
latent_covariates <- two_levels(Y[1:3], 1, of_cells = "cell1 ~ slope_x1*x1", of_donors = "donor1 ~ slope_w1*w1")
donor_factor <- two_levels(Y, 1, of_donors = c(measured_by("extra", Y), unit_variances("extra")))

expected <- list(
  no_donors = case("cells.csv", X, 3, unrestricted, varimax_loadings),
  donors = case("donors.csv", Y, 2, two_levels(Y, 2)),
  missing_modality = case("missing_modality.csv", Y, 2, two_levels(Y, 2), missing = "ml"),
  missing_entries = case("missing_entries.csv", Y, 2, two_levels(Y, 2), missing = "ml"),
  covariates = case("donors.csv", Y, 2, covariates, feature_slopes),
  latent_covariates = case("donors.csv", Y[1:3], 1, latent_covariates, latent_slopes),
  donor_factor = case("donors.csv", Y, 1, donor_factor),
  programs = case("cells.csv", X, 3, programs),
  residual_link = case("cells.csv", X, 3, c(programs, "x7 ~~ x8"), link)
)
jsonlite::write_json(expected, "expected.json", auto_unbox = TRUE, digits = 6, pretty = TRUE)
