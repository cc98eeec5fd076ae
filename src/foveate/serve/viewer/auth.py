"""The viewer's credentials: a bearer token, or a URL that is signed with it.

Cookies are never used, because a browser sends them to every port of a host.
"""

import hmac

from fastapi import Request


def is_authorized(request: Request, token: str) -> bool:
    """Return whether `request` has `token` as its bearer token, or a valid signature.

    An image, a player or a link cannot send a header. The page therefore appends `&signature=`
    and the HMAC-SHA256 of the path and query, which authorises a GET of that URL only.
    """
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    if hmac.compare_digest(bearer.encode(), token.encode()):
        return True
    query, _, signature = request.scope["query_string"].rpartition(b"&signature=")
    signed_url = request.scope["path"].encode(errors="replace") + b"?" + query
    expected_signature = hmac.new(token.encode(), signed_url, "sha256").hexdigest()
    return request.method == "GET" and hmac.compare_digest(signature, expected_signature.encode())
