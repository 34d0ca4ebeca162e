import base64
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from lendstream.config import oauth
from lendstream.config.kafka import KafkaSettings
from lendstream.config.oauth import Token, TokenCache, tokens_for
from lendstream.errors import UserError
from tests.support.services import TokenEndpoint

CLIENT = {"sasl_mechanism": "OAUTHBEARER", "sasl_username": "lender", "sasl_password": "hidden"}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        (CLIENT, "goes with one of"),
        ({"msk_region": "eu-west-1"}, "goes with one of"),
        (CLIENT | {"oauth_token_url": "http://login.example.com/token"}, "expected an https address"),
        ({"sasl_mechanism": "OAUTHBEARER", "oauth_token_url": "https://login.example.com"}, "SASL_USERNAME"),
        (CLIENT | {"oauth_token_url": "https://login.example.com", "oauth_extensions": "pool"}, "oauth_extensions"),
    ],
)
def test_incomplete_or_unsafe_settings_are_refused(fields, complaint):
    with pytest.raises(UserError, match=complaint):
        KafkaSettings.load(**fields)


def test_one_token_is_fetched_with_the_scope_and_no_redirect_is_followed():
    with TokenEndpoint("lender", "hidden") as endpoint:
        settings = KafkaSettings(
            **CLIENT, oauth_token_url=endpoint.url, oauth_scope="kafka", oauth_extensions="a=1,b=2"
        )
        provider = settings.kafka_python()["sasl_oauth_token_provider"]
        assert provider.token() == provider.token()
        assert provider.extensions() == {"a": "1", "b": "2"}
        assert endpoint.forms == [{"grant_type": ["client_credentials"], "scope": ["kafka"]}]
        with pytest.raises(UserError, match="HTTP 302"):
            tokens_for(KafkaSettings(**CLIENT, oauth_token_url=endpoint.url + "/moved")).get()


def test_a_token_is_renewed_at_half_its_life_and_outlasts_a_failed_renewal(monkeypatch):
    answers, clock = [Token("second", 100), Token("first", 100)], SimpleNamespace(now=0)
    monkeypatch.setattr(oauth, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def fetch():
        if not answers:
            raise UserError("the provider is down")
        return answers.pop()

    def token_at(now):
        clock.now = now
        return tokens.get()

    tokens = TokenCache(fetch)
    assert [token_at(now) for now in (0, 49, 50, 149)] == ["first", "first", "second", "second"]
    with pytest.raises(UserError, match="is down"):
        token_at(150)


def test_msk_gets_a_token_signed_with_the_processs_credentials(monkeypatch, tmp_path):
    # Signing needs no network, and these keep the signer from looking for other credentials.
    variables = {"ACCESS_KEY_ID": "example", "SECRET_ACCESS_KEY": "example", "EC2_METADATA_DISABLED": "true"}
    for name, value in (
        variables | dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], tmp_path / "none")
    ).items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    settings = KafkaSettings(sasl_mechanism="OAUTHBEARER", msk_region="eu-west-1")
    token = settings.kafka_python()["sasl_oauth_token_provider"].token()
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert settings.security_protocol == "SASL_SSL"
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].endswith("/eu-west-1/kafka-cluster/aws4_request")
