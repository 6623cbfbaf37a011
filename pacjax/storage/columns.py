"""The columns of a comparison's table. Nothing slow is imported, so the command can read them."""

# New ones go last: the command knows a CSV file of its own by its starting with these.
TABLE_COLUMNS = [
    "bound",
    "target",
    "log_mass",
    "log_mass_se",
    "kl",
    "train_loss",
    "test_loss",
    "gap",
    "diagnostics",
    "seconds",
    "tied_with",
    "error",
    "kl_per_row",
    "commonest_class_error",
    "log_normalizer",
    "log_normalizer_se",
    "estimated_loss",
    "estimated_loss_se",
    "test_loss_se",
    "behind",
    "behind_se",
    "constant_loss",
]
