import pytest

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError

SASL = {"sasl_mechanism": "PLAIN", "sasl_username": "lender", "sasl_password": "hunter2"}


def test_options_override_the_environment(monkeypatch):
    monkeypatch.setenv("LENDSTREAM_BROKER", "a:1, [::1]:2")
    monkeypatch.setenv("LENDSTREAM_PREFIX", "staging")
    settings = KafkaSettings.load(broker=None, prefix="live")
    assert (settings.servers, settings.topic("activity")) == (["a:1", "[::1]:2"], "live.activity")


@pytest.mark.parametrize(
    ("given", "protocol"),
    [({}, "PLAINTEXT"), ({"tls": True}, "SSL"), (SASL, "SASL_SSL"), (SASL | {"tls": False}, "SASL_PLAINTEXT")],
)
def test_a_password_travels_over_tls_unless_told_otherwise(given, protocol):
    assert KafkaSettings.load(**given).security_protocol == protocol


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"broker": "localhost"}, "expected HOST:PORT"),
        ({"broker": "localhost:70000"}, "expected HOST:PORT"),
        ({"broker": "lender:hunter2@kafka:9092"}, "LENDSTREAM_SASL_USERNAME"),
        ({"prefix": "my prefix"}, "letters, digits"),
        ({"sasl_password": "hunter2"}, "set LENDSTREAM_SASL_MECHANISM"),
        (SASL | {"sasl_mechanism": "GSSAPI"}, "SCRAM-SHA-256"),
        (SASL | {"tls_ca_file": "no-such.pem"}, "no-such.pem"),
        (SASL | {"tls_ca_file": __file__}, "Expected PEM files"),
    ],
)
def test_mistakes_are_named_and_the_password_is_not(given, complaint):
    with pytest.raises(UserError, match=complaint) as refused:
        KafkaSettings.load(**given).kafka_python()
    assert "hunter2" not in str(refused.value)


def test_printing_the_settings_shows_no_password():
    settings = KafkaSettings.load(**SASL)
    assert "hunter2" not in f"{settings} {settings.model_dump_json()} {settings!r}"
