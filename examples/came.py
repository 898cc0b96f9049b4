"""CAME (Luo et al., arXiv 2307.02047): Adafactor whose steps shrink where they are unsure."""

from surestep import rules
from surestep.rules import Slot, column_mean, maximum, rms, row_mean, rsqrt


def factored(rows, columns, squares, beta):
    """Average the rows and columns of `squares`. Return both, and their inverse root."""
    rows = beta * rows + (1 - beta) * row_mean(squares)
    columns = beta * columns + (1 - beta) * column_mean(squares)
    return rows, columns, rsqrt(rows / column_mean(rows)) * rsqrt(columns)


@rules.optimizer(
    Slot("exp_avg"),
    Slot("exp_avg_sq", signed=False, least_bits=32),
    Slot("exp_avg_sq_row", shape="row"),
    Slot("exp_avg_sq_col", shape="column"),
    Slot("exp_avg_res_row", shape="row"),
    Slot("exp_avg_res_col", shape="column"),
)
def CAME(
    w, g, s, t, lr, eps=(1e-30, 1e-16), clip_threshold=1.0, betas=(0.9, 0.999, 0.9999),
    weight_decay=0.0,
):  # fmt: skip
    if w.ndim < 2:
        s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * (g**2 + eps[0])
        scale = rsqrt(s.exp_avg_sq)
    else:
        old = s.exp_avg_sq_row, s.exp_avg_sq_col
        s.exp_avg_sq_row, s.exp_avg_sq_col, scale = factored(*old, g**2 + eps[0], betas[1])
    u = scale * g / maximum(rms(scale * g) / clip_threshold, 1)
    s.exp_avg = m = betas[0] * s.exp_avg + (1 - betas[0]) * u
    if w.ndim >= 2:
        old = s.exp_avg_res_row, s.exp_avg_res_col
        s.exp_avg_res_row, s.exp_avg_res_col, trust = factored(
            *old, (u - m) ** 2 + eps[1], betas[2]
        )
        m = trust * m
    return w - lr * weight_decay * w - lr * m


if __name__ == "__main__":
    rules.check(CAME, lr=1e-4)
    print("CAME passes.")
