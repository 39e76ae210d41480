"""A regex for each `format` of JSON Schema that limits a string."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_CLOCK_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_CALENDAR_SPAN = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_LETTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"(?:{_URI_LETTER}|[:@])"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _ipv6() -> str:
    def groups(low: int, high: int) -> str:
        """From `low` to `high` groups of digits, with colons between them."""
        return f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{low - 1},{high - 1}}}"

    shortened = [f"{groups(before, before)}::(?:{groups(1, 7 - before)})?" for before in range(1, 7)]
    return "|".join([groups(8, 8), f"::(?:{groups(1, 7)})?", f"{groups(7, 7)}::", *shortened])


def _uri() -> str:
    authority = rf"//(?:(?:{_URI_LETTER}|:)*@)?(?:{_URI_LETTER}*|\[(?:{_ipv6()})\])(?::[0-9]*)?"
    tail = f"(?:{_SEGMENT}|[/?])*"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|/?{_SEGMENT}+)(?:/{_SEGMENT}*)*(?:\?{tail})?(?:#{tail})?"


def _base64(letters: str) -> str:
    return f"(?:{letters}{{4}})*(?:{letters}{{2}}==|{letters}{{3}}=)?"


# Each matches a whole string. Any other format only describes its strings, as `path` and `password` do.
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_CALENDAR_SPAN}(?:{_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "email": rf"{_MAIL_WORD}(?:\.{_MAIL_WORD})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": _ipv6(),
    "ipvanyaddress": rf"{_BYTE}(?:\.{_BYTE}){{3}}|{_ipv6()}",
    "uri": _uri(),
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
}
