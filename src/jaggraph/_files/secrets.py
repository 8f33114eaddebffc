"""Keeps credentials out of text that is shown or saved.

A URL keeps its scheme, host and path. What comes before an `@` or after a `?` or `#` is dropped, unless it is
known to be part of the address.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote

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
_SUFFIX = r"\.(parquet|parq|pqt?|root|arrows?|feather|ipc|h5|hdf5?|he5|csv|tsv|xyz|extxyz|zip|tar|gz)"


def without_secrets(text: str, storage_options: Mapping[str, Any] | None = None, source: str = "") -> str:
    """`text`, which is a source or a message, less the credentials in its URLs.

    Libraries also quote parts of what they were given, so the values of `storage_options` and the
    credentials of the URL `source` are replaced wherever they stand.
    """
    urls = _WHOLE_URL if re.match(r"(\w+::)*[\w+.-]+://", text) else _URL_IN_TEXT
    text = urls.sub(lambda url: f"{url[1]}://{_split(url[1].lower(), url[2])[1]}", text)
    for value in sorted({*_strings(storage_options), *_credentials(source)} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "***", text)
    return text


def raise_alone(error: BaseException) -> NoReturn:
    """Raises `error` without those that led to it, which may quote a URL. `from None` only hides them."""
    try:
        raise error from None
    finally:
        error.__context__ = None


def _split(scheme: str, url: str) -> tuple[str, str, str]:
    """What follows `://`, as the login, the part that is safe, and the query or fragment."""
    if scheme in _ONLY_A_PATH:
        return "", url, ""
    login = _login(scheme, url)
    url = url.removeprefix(login)
    marks = (mark.start() for mark in re.finditer("[?#]", url))
    end = next((at for at in marks if scheme in _WEB or not _continues_path(url[:at], url[at:])), len(url))
    path, query = url[:end], url[end:]
    # Without these two, the source would name other events: a version in S3, and a ROOT file's tree.
    version = re.match(r"\?versionId=[\w.+-]+(?=[&#:]|$)", query) if scheme in _NO_PORT else None
    tree = (
        re.fullmatch(r"[^:]*(:[A-Za-z_][\w/;.-]*)", query) if re.search(r"(?i)\.root[.\d*]*$", path) else None
    )
    kept = (version[0] if version else ""), (tree[1] if tree else "")
    return login, path + "".join(kept), query.removeprefix(kept[0]).removesuffix(kept[1])


def _login(scheme: str, url: str) -> str:
    """The start of `url` that may be a credential, with its `@`."""
    start = re.split("[/?#]", url)[0]
    name, at, _ = start.rpartition("@")
    is_address = scheme == "github" or (scheme in _NAME_BEFORE_AT and ":" not in name)
    if at and is_address and not _TOKEN.search(name):
        return ""
    has_port = scheme not in _NO_PORT and re.fullmatch(r"[^:]+:\d{1,5}|\[.*\](:\d+)?", start)
    if ":" not in (name if at else start) or (has_port and not at):
        return name + at
    # A password may hold any character. It ends before a host with a dot or port, or else at the last `@`.
    found = re.match(r"(?s).*?@(?=[\w-]+[.:][\w.:-]+(/|[?#].*=|$))|[^@]*@([^=]*@)?", url)
    return found[0] if found else ""


def _continues_path(before: str, rest: str) -> bool:
    """Whether the `?` or `#` that `rest` starts with is a wildcard or part of a name."""
    if re.match(r".[^/?#]*[=&]", rest) or (re.search(rf"(?i){_SUFFIX}$", before) and rest[1:2].isalnum()):
        return False
    return bool(re.search(rf"(?i)^\?[-_.?\[]|^.\w?\w?$|[*/]|{_SUFFIX}\b", rest))


def _credentials(source: str) -> Iterator[str]:
    """The pieces of what is dropped from `source`, as they were written and as a client may rewrite them."""
    for scheme, url in _WHOLE_URL.findall(source):
        login, _, query = _split(scheme.lower(), url)
        values = re.sub(r"[?#&][\w.-]+=", "&", query)
        # Short values, as in `sp=r`, are no secrets and would match ordinary words.
        pieces = [piece for piece in re.split(r"[\s\"'?#&/:@]", values) if len(piece) > 3]
        for piece in (*pieces, *re.split(r"[\s\"'?#&/:@]", login)):
            yield from (piece, piece.lower(), unquote(piece), quote(piece, safe=""))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
