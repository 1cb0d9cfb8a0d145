# Fits lme4 to each DIRECTORY/*.csv, for robustness.py, and writes the estimates beside it: the fixed effects,
# the covariance of the random intercept and slopes, and the noise variance.
suppressMessages(library(lme4))
for (path in Sys.glob(file.path(commandArgs(TRUE)[1], "*.csv"))) {
  control <- lmerControl(check.nobs.vs.nRE = "ignore", check.nobs.vs.nlev = "ignore", calc.derivs = FALSE,
                         check.rankX = "ignore", check.scaleX = "ignore")
  fit <- suppressMessages(suppressWarnings(
    lmer(y ~ x1 + x2 + z + (1 + x1 + x2 | task), read.csv(path), control = control)
  ))
  writeLines(format(c(fixef(fit), VarCorr(fit)$task, sigma(fit)^2), digits = 17), paste0(path, ".out"))
}
