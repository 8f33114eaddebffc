"""Keeps credentials out of text that is shown or saved.

A URL keeps its scheme, host and path. What comes before an `@` or after a `?` or `#` is dropped, unless it is
known to be part of the address.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, unquote

from jaggraph._files.formats import all_suffixes

# A URL ends where the next link of a chain begins, as in `zip://a.parquet::s3://bucket/b.zip`.
_URL = r"(?<![a-z0-9])([a-z][a-z0-9+.-]*)://((?:(?!::\w+:(?::|//)){})*)"
_WHOLE_URL = re.compile(_URL.format("."), re.IGNORECASE | re.DOTALL)
_URL_IN_TEXT = re.compile(_URL.format(r"""[^\s"']"""), re.IGNORECASE)

_ONLY_A_PATH = {"file", "local", "memory", "zip", "tar", "libarchive", "dir"}
_WEB = {"http", "https", "dav", "davs", "webdav"}
_NO_PORT = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "hf"}
# In these, a name before the `@` is a container, a repository or a login.
_NAME_BEFORE_AT = {"abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf"}
_NAME_BEFORE_AT |= {"sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs", "root"}
_TOKEN = re.compile(r"\b(hf_|gh[a-z]_|github_pat_)")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz")
_SEPARATORS = r"[\s\"'?#&/:@]"


class _Parts(NamedTuple):
    """What follows `://` in a URL. The `login` and the `query` may hold credentials."""

    login: str
    safe: str
    query: str


def without_secrets(text: str, storage_options: Mapping[str, Any] | None = None, source: str = "") -> str:
    """`text`, which is a source or a message, less the credentials in its URLs.

    Libraries also quote parts of what they were given, so the values of `storage_options` and the
    credentials of the URL `source` are replaced wherever they stand.
    """

    def safe_url(url: re.Match[str]) -> str:
        scheme, rest = url.groups()
        return f"{scheme}://{_split(scheme.lower(), rest).safe}"

    # In a message, a URL ends at a space or a quote. A source is all URL, whatever characters it has.
    is_source = re.match(r"(\w+::)*[\w+.-]+://", text)
    text = (_WHOLE_URL if is_source else _URL_IN_TEXT).sub(safe_url, text)

    secrets = {*_strings(storage_options), *_credentials(source)} - {""}
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def raise_alone(error: BaseException) -> NoReturn:
    """Raises `error` without those that led to it, which may quote a URL. `from None` only hides them."""
    try:
        raise error from None
    finally:
        error.__context__ = None


def _split(scheme: str, url: str) -> _Parts:
    """Parts `url`, which is what follows `://`."""
    if scheme in _ONLY_A_PATH:
        return _Parts("", url, "")
    login = _login(scheme, url)
    url = url.removeprefix(login)
    end = _end_of_path(scheme, url)
    path = url[:end]
    query = url[end:]

    # Two things in a query are kept, since without them the source would name other events.
    version = tree = ""
    if scheme in _NO_PORT and (match := re.match(r"\?versionId=[\w.+-]+(?=[&#:]|$)", query)):
        version = match[0]  # of an object in S3
    is_root_file = re.search(r"(?i)\.root[.\d*]*$", path)
    if is_root_file and (match := re.fullmatch(r"[^:]*(:[A-Za-z_][\w/;.-]*)", query)):
        tree = match[1]
    return _Parts(login, path + version + tree, query.removeprefix(version).removesuffix(tree))


def _end_of_path(scheme: str, url: str) -> int:
    """Where the query or the fragment begins. Off the web, a `?` or `#` may also be part of the path."""
    for mark in re.finditer("[?#]", url):
        if scheme in _WEB or not _continues_path(url[: mark.start()], url[mark.start() :]):
            return mark.start()
    return len(url)


def _login(scheme: str, url: str) -> str:
    """The start of `url` that may be a credential, with its `@`."""
    authority = re.split("[/?#]", url)[0]
    name, at_sign, _ = authority.rpartition("@")
    if at_sign:
        is_address = scheme == "github" or (scheme in _NAME_BEFORE_AT and ":" not in name)
        if is_address and not _TOKEN.search(name):
            return ""
        if ":" not in name:
            return name + at_sign
    else:
        has_port = scheme not in _NO_PORT and re.fullmatch(r"[^:]+:\d{1,5}|\[.*\](:\d+)?", authority)
        if ":" not in authority or has_port:
            return ""
    # There is a password, and it may hold any character. It ends before a host that has a dot or a port, or
    # else at the last `@`.
    login = re.match(r"(?s).*?@(?=[\w-]+[.:][\w.:-]+(/|[?#].*=|$))|[^@]*@([^=]*@)?", url)
    return login[0] if login else ""


def _continues_path(before: str, rest: str) -> bool:
    """Whether the `?` or `#` that `rest` starts with is a wildcard or part of a name."""
    suffix = "(" + "|".join(map(re.escape, [*all_suffixes(), *_ARCHIVE_SUFFIXES])) + ")"
    is_parameter = re.match(r".[^/?#]*[=&]", rest)  # ?token=...
    follows_whole_name = re.search(rf"(?i){suffix}$", before) and rest[1:2].isalnum()  # a.parquet?abc
    if is_parameter or follows_whole_name:
        return False
    signs_of_a_path = [
        r"^\?[-_.?\[]",  # a?_1, a??
        r"^.\w?\w?$",  # too short for a secret
        r"[*/]",
        rf"{suffix}\b",
    ]
    return bool(re.search("|".join(signs_of_a_path), rest, re.IGNORECASE))


def _credentials(source: str) -> Iterator[str]:
    """The pieces of what is dropped from `source`, as they were written and as a client may rewrite them."""
    for scheme, url in _WHOLE_URL.findall(source):
        login, _, query = _split(scheme.lower(), url)
        values = re.sub(r"[?#&][\w.-]+=", "&", query)
        # Short values, as in `sp=r`, are no secrets and would match ordinary words.
        pieces = [piece for piece in re.split(_SEPARATORS, values) if len(piece) > 3]
        pieces += re.split(_SEPARATORS, login)
        for piece in pieces:
            yield from (piece, piece.lower(), unquote(piece), quote(piece, safe=""))


def _strings(value: Any) -> Iterator[str]:
    """The texts at any depth of a dict or list."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
