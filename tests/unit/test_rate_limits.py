"""Reading a 429's headers, in the forms of RFC 9110, the RateLimit drafts, the Hub and Docker Hub."""

import time

import pytest

from tests.support.sources import clock, refused  # noqa: F401
from triton_operator.errors import Reason
from triton_operator.sources.access import Access
from triton_operator.sources.http import rate_limits

HOST = Access("https://store.test", anonymous=True)
DATE = {"date": "Wed, 21 Oct 2015 07:28:00 GMT"}

pytestmark = pytest.mark.usefixtures("clock")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": " 120 "}, 120),
        ({"retry-after": "120, 120"}, 120),
        ({"retry-after": "Wed, 21 Oct 2015 07:30:00 GMT"} | DATE, 120),
        ({"retry-after": "Wed Oct 21 07:30:00 2015"} | DATE, 120),
        ({"retry-after": "1445412600"} | DATE, 120),
        ({"retry-after": "120", "ratelimit": '"api";r=0;t=55'}, 120),
        ({"retry-after": "soon", "ratelimit": '"api";r=0;t=55'}, 55),
        ({"ratelimit": '"day";r=90;t=3000, "minute";r=0;t=55'}, 55),
        ({"ratelimit": "limit=100, remaining=0, reset=55"}, 55),
        ({"ratelimit-reset": "55"}, 55),
        ({"x-ratelimit-reset": "1445412600"} | DATE, 120),
        ({"ratelimit-limit": "100;w=21600", "ratelimit-remaining": "0;w=21600"}, 60),
        ({"retry-after": "86400"}, 3600),
        ({"retry-after": "9" * 5000}, 3600),
        ({"retry-after": "Fri, 31 Dec 9999 23:59:59 GMT"}, 3600),
        *(({"retry-after": value}, 0) for value in ("", "0", "-5", "nan", "inf", "²", DATE["date"])),
        ({"retry-after": "Fri, 31 Dec 99999999999999999999 23:59:59 GMT"}, 0),
    ],
)
def test_the_wait_is_what_the_reply_states_and_at_most_an_hour(headers, seconds):
    assert rate_limits.refusal(HOST, headers).reason is Reason.SOURCE_RATE_LIMITED
    assert rate_limits.seconds_left(HOST) == pytest.approx(seconds, abs=0.001)


def test_the_message_names_the_limit_and_the_time_but_quotes_no_text_of_the_server():
    headers = {
        "retry-after": "90",
        "ratelimit-limit": "100;w=21600;private",
        "ratelimit": '"private text";r=0',
    }
    rate_limits.refusal(HOST, headers)
    until = time.strftime("%H:%M:%S UTC", time.gmtime(rate_limits.current(HOST).until))
    with refused(Reason.SOURCE_RATE_LIMITED, "100 requests in 21600 s", until, "source.secretRef") as caught:
        rate_limits.require_none(HOST)
    assert "private" not in caught.value.message


def test_a_limit_is_of_one_host_and_one_login_whatever_its_secret_is_called():
    def login(token, secret="Secret a", host=HOST.endpoint):
        return Access(host, login=(("token", token),), identity=secret)

    rate_limits.refusal(login("t"), {"retry-after": "90"})
    rate_limits.refusal(login("t"), {"retry-after": "5"})
    assert rate_limits.seconds_left(login("t", "Secret b")) == pytest.approx(90)
    others = (HOST, Access(HOST.endpoint), login("u"), login("t", host="https://other.test"))
    assert not any(map(rate_limits.current, others))
