"""Pieces of PromQL. They read the gateway's own series, so the dashboard needs no rules."""

WINDOW = "$__rate_interval"


def series(name: str, *matchers: str) -> str:
    selector = ", ".join(['model=~"$model"', *matchers])
    return f"briskgate_{name}{{{selector}}}"


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def rate(name: str, *matchers: str, by: str = "", window: str = WINDOW) -> str:
    return total(f"rate({series(name, *matchers)}[{window}])", by)


def increase(name: str, *matchers: str, by: str = "") -> str:
    return total(f"increase({series(name, *matchers)}[{WINDOW}])", by)


def quantile(share: float, name: str, *matchers: str, by: str = "", window: str = WINDOW) -> str:
    buckets = rate(f"{name}_bucket", *matchers, by=f"le, {by}" if by else "le", window=window)
    return f"histogram_quantile({share}, {buckets})"


def percentiles(name: str, *matchers: str) -> dict[str, str]:
    return {f"p{n}": quantile(n / 100, name, *matchers) for n in (50, 95, 99)}


def or_zero(expression: str) -> str:
    """For what only some deployments have."""
    return f"{expression} or on () vector(0)"
