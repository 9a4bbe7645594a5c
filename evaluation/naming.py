"""From a column of per-sample figures to the key that its mean is logged under."""


def score_name(column: str) -> str:
    """`psnr` is logged as `val/psnr`, and `baseline_psnr` as `baseline/psnr`."""
    return column.replace("_", "/", 1) if column.startswith("baseline_") else f"val/{column}"
