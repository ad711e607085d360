"""The statuses of several shards as one."""

from typing import Any


def summed(statuses: list[dict[str, Any] | None]) -> dict[str, Any]:
    present = [status for status in statuses if status is not None]
    weights: dict[str, int] = {}
    for name, version in (item for status in present for item in status["weights"].items()):
        weights[name] = max(version, weights.get(name, 0))
    return {"tables": _sum([s["tables"] for s in present]), "weights": weights, "shards": statuses}


def _sum(values: list[Any]) -> Any:
    match values[0]:
        case dict():
            keys = dict.fromkeys(key for value in values for key in value)
            return {key: _sum([value[key] for value in values if key in value]) for key in keys}
        case list():
            return sorted({item for value in values for item in value})
        case int() | float():
            return sum(values)
    return "; ".join(dict.fromkeys(filter(None, values))) or None
