"""Who may call what. Both protocols ask here before they answer."""

import hmac

from moemesh.serve.refusals import Forbidden, Unauthenticated
from moemesh.serve.settings import Settings


def authenticate(
    settings: Settings, authorization: str | None, *, is_admin: bool = False, is_from_page: bool = False
) -> None:
    """Raises unless the value of the `Authorization` header allows the call.

    Args:
        is_admin: the call changes the engine. Such calls can read the server's files, so strangers need the admin key.
        is_from_page: a browser sent it. A web page can reach loopback too, so it counts as a stranger.
    """
    if _bears_key(authorization, settings.admin_key):
        return
    if settings.api_key and not _bears_key(authorization, settings.api_key):
        raise Unauthenticated("this server needs its API key, as 'Authorization: Bearer KEY'")
    if is_admin and settings.admin_key:
        raise Forbidden("this call needs the admin key, as 'Authorization: Bearer KEY'")
    if is_admin and (is_from_page or not settings.is_loopback):
        raise Forbidden("this call is off, except to programs on loopback, unless the server has an --admin-key")


def _bears_key(authorization: str | None, key: str | None) -> bool:
    """Whether an Authorization header is "Bearer KEY". The comparison takes constant time."""
    if key is None or authorization is None:
        return False
    scheme, _, token = authorization.partition(" ")
    token_bytes = token.strip().encode(errors="replace")
    is_equal = hmac.compare_digest(token_bytes, key.encode())
    return scheme.lower() == "bearer" and is_equal
