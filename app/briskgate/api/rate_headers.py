"""OpenAI's rate-limit headers."""

from briskgate.gateway.limits import Allowance


def rate_headers(allowances: list[Allowance]) -> dict[str, str]:
    headers = {}
    for each in allowances:
        minutes, seconds = divmod(round(each.seconds_until(each.limit), 3), 60)
        reset = f"{minutes:.0f}m{seconds:g}s".removeprefix("0m")
        headers[f"x-ratelimit-limit-{each.kind}"] = str(each.limit)
        headers[f"x-ratelimit-remaining-{each.kind}"] = str(max(0, int(each.level)))
        headers[f"x-ratelimit-reset-{each.kind}"] = reset
    return headers
