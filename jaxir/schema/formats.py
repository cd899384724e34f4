"""The values of `format`, as regular expressions. Each matches only valid text, and nearly all of it."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,12}})?([Zz]|[+-]{_CLOCK})"
_PERIOD = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return rf"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        rf"{_GROUP}(:{_GROUP}){{7}}",
        rf"::([fF]{{4}}:)?{_IPV4}",
        *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
    ]
)
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_DOMAIN = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_DOMAIN}(\.{_DOMAIN})*"
_POINTER = r"(/([^~/]|~[01])*)*"


def _uri(letters: str, relative: bool) -> str:
    def character(extra: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{extra}-]|%{_HEX}{_HEX})"

    path = f"{character(':@/')}*"
    authority = rf"//({character(':')}*@)?{character('')}*(:\d*)?(/{path})?"
    rest = rf"(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"
    absolute = rf"[a-zA-Z][a-zA-Z0-9+.-]*:({authority}|/?({character(':@')}{path})?)"
    local = rf"{authority}|/({character(':@')}{path})?|({character('@')}+(/{path})?)?"
    return f"({absolute}|{local}){rest}" if relative else absolute + rest


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_PERIOD})?|{_PERIOD}|\d+W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "idn-hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(r"\xa0-\ud7ff", relative=False),
    "iri-reference": _uri(r"\xa0-\ud7ff", relative=True),
    "uri-template": rf"([\w!#$&(-/:;=?@\[\]~]|%{_HEX}{_HEX}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
LONGEST = {"hostname": 253, "idn-hostname": 253, "ipv4": 15, "ipv6": 45}
NOT_REGULAR = {"regex"}
