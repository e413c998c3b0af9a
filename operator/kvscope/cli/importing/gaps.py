"""Marks the place in a word of a value that is not known here, such as `$MODEL` or `<your token>`."""

GAP = "\0"


def gap(what: str) -> str:
    return f"{GAP}{what}{GAP}"


def gap_in(text: str) -> str | None:
    return text.split(GAP)[1] if GAP in text else None


def unknown(missing: str) -> str:
    remedy = f"give --env {missing[1:]}=VALUE" if missing.startswith("$") else "write the value in its place"
    return f"{missing} is not known here; {remedy}"
