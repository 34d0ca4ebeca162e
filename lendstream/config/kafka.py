"""Where Kafka is and how to sign in: one settings object for every client."""

import logging
import re
import ssl
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, FilePath, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from lendstream.errors import UserError, describe_invalid

CHANGELOG = "changelog"
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", re.ASCII)


class KafkaSettings(BaseSettings):
    """Each field is also read from the environment, as `LENDSTREAM_` and its name."""

    model_config = SettingsConfigDict(
        env_prefix="LENDSTREAM_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    broker: str = Field("127.0.0.1:9092", description="`HOST:PORT`, or several with commas between.")
    prefix: str = Field("lendstream", description="A topic's full name is this, a dot and the topic.")
    # None turns TLS on with any other TLS or SASL setting, so that a password is never sent in the clear unasked.
    tls: bool | None = Field(
        None, description="Whether to use TLS. By default it is on if a CA, a certificate or SASL is set."
    )
    tls_ca_file: FilePath | None = Field(
        None,
        description="The CA in PEM, in place of the system's. The broker's certificate and name are always verified.",
    )
    tls_cert_file: FilePath | None = Field(None, description="A client certificate in PEM.")
    tls_key_file: FilePath | None = Field(None, description="That certificate's key in PEM.")
    tls_key_password: SecretStr | None = Field(None, description="The password of an encrypted key.")
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = Field(
        None, description="How to sign in. OAUTHBEARER also needs a token URL or an MSK region."
    )
    sasl_username: str | None = Field(None, description="The user's name, or with OAUTHBEARER the client's id.")
    sasl_password: SecretStr | None = Field(
        None, description="The user's password, or with OAUTHBEARER the client's secret."
    )
    oauth_token_url: str | None = Field(
        None, description="With OAUTHBEARER, the OIDC provider's token endpoint. It must be https, or on loopback."
    )
    oauth_scope: str | None = Field(None, description="The scope to ask that provider for.")
    oauth_extensions: str | None = Field(
        None,
        pattern=r"^[A-Za-z]+=[!-+\--~]+(,[A-Za-z]+=[!-+\--~]+)*$",
        description="SASL extensions, such as Confluent Cloud's `logicalCluster=lkc-1,identityPoolId=pool-1`.",
    )
    msk_region: str | None = Field(
        None,
        pattern="^[a-z0-9-]+$",
        description="With OAUTHBEARER, signs in to Amazon MSK in this region with the process's AWS credentials.",
    )

    @classmethod
    def load(cls, **given: Any) -> Self:
        """The environment's settings, overridden by those of `given` that are not None."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            raise UserError(f"Kafka settings (options or LENDSTREAM_* variables): {describe_invalid(error)}") from None

    @field_validator("broker")
    @classmethod
    def _check_addresses(cls, broker: str) -> str:
        addresses = [address.strip() for address in broker.split(",")]
        if "@" in broker:
            raise ValueError("expected HOST:PORT; a user and password go in LENDSTREAM_SASL_USERNAME and _PASSWORD")
        if not all((match := _ADDRESS.fullmatch(address)) and 0 < int(match[2]) < 2**16 for address in addresses):
            raise ValueError(f"expected HOST:PORT, or several with commas between; found {broker!r}")
        return ",".join(addresses)

    @field_validator("prefix")
    @classmethod
    def _check_prefix(cls, prefix: str) -> str:
        if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9._-]{0,199}", prefix):
            raise ValueError(f"expected up to 200 letters, digits, dots, dashes and underscores; found {prefix!r}")
        return prefix

    @field_validator("oauth_token_url")
    @classmethod
    def _check_token_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            is_local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
            if not (is_local or parts.scheme == "https") or not parts.hostname or "@" in parts.netloc:
                raise ValueError("expected an https address with no user in it, as the client's secret is sent there")
        return url

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        sasl = {name: getattr(self, name) for name in ("sasl_mechanism", "sasl_username", "sasl_password")}
        token_sources = [source for source in (self.oauth_token_url, self.msk_region) if source]
        if len(token_sources) != (1 if self.sasl_mechanism == "OAUTHBEARER" else 0):
            raise ValueError(
                "LENDSTREAM_SASL_MECHANISM=OAUTHBEARER goes with one of LENDSTREAM_OAUTH_TOKEN_URL and "
                "LENDSTREAM_MSK_REGION"
            )
        if (
            not self.msk_region
            and any(sasl.values())
            and (missing := [name for name, value in sasl.items() if not value])
        ):
            raise ValueError(f"SASL needs a mechanism, a username and a password; set LENDSTREAM_{missing[0].upper()}")
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("a TLS key needs its certificate; set LENDSTREAM_TLS_CERT_FILE")
        return self

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def unprefixed(self, topic: str) -> str:
        return topic.removeprefix(f"{self.prefix}.")

    @property
    def changelog_topic(self) -> str:
        return self.topic(CHANGELOG)

    @property
    def group(self) -> str:
        """The workers' consumer group."""
        return f"{self.prefix}.workers"

    @property
    def ingest_group(self) -> str:
        return f"{self.prefix}.ingest"

    @property
    def dispatcher_group(self) -> str:
        return f"{self.prefix}.dispatchers"

    @property
    def servers(self) -> list[str]:
        return self.broker.split(",")

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_ca_file or self.tls_cert_file or self.sasl_mechanism) if self.tls is None else self.tls

    @property
    def security_protocol(self) -> str:
        return ("SASL_" if self.sasl_mechanism else "") + ("SSL" if self.uses_tls else "PLAINTEXT")

    def ssl_context(self) -> ssl.SSLContext | None:
        """Verifies the broker's certificate and host name."""
        if not self.uses_tls:
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca_file)
            if self.tls_cert_file:
                password = self.tls_key_password.get_secret_value() if self.tls_key_password else ""
                context.load_cert_chain(self.tls_cert_file, self.tls_key_file, password)
        except ssl.SSLError as error:
            files = ", ".join(str(file) for file in (self.tls_ca_file, self.tls_cert_file, self.tls_key_file) if file)
            raise UserError(
                f"cannot load the TLS files {files}: {error}. Expected PEM files, with LENDSTREAM_TLS_KEY_PASSWORD "
                "if the key is encrypted."
            ) from None
        return context

    def sasl_extensions(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.oauth_extensions.split(",")) if self.oauth_extensions else {}

    def kafka_python(self) -> dict[str, Any]:
        """Keyword arguments for any kafka-python client."""
        return self._client_arguments(is_async=False)

    def aiokafka(self) -> dict[str, Any]:
        """Keyword arguments for any aiokafka client."""
        return self._client_arguments(is_async=True)

    def _client_arguments(self, *, is_async: bool) -> dict[str, Any]:
        library_log = logging.getLogger("aiokafka.conn" if is_async else "kafka")
        if self.sasl_mechanism and library_log.isEnabledFor(logging.DEBUG):
            # Its debug log would hold the password or the token.
            library_log.setLevel(logging.INFO)
        arguments: dict[str, Any] = {
            "bootstrap_servers": self.servers,
            "security_protocol": self.security_protocol,
            "ssl_context": self.ssl_context(),
        }
        if self.sasl_mechanism == "OAUTHBEARER":
            # Imported here, as it loads both client libraries.
            from lendstream.config.oauth import AiokafkaProvider, KafkaPythonProvider

            provider = AiokafkaProvider(self) if is_async else KafkaPythonProvider(self)
            arguments |= {"sasl_mechanism": self.sasl_mechanism, "sasl_oauth_token_provider": provider}
        elif self.sasl_password:
            arguments |= {
                "sasl_mechanism": self.sasl_mechanism,
                "sasl_plain_username": self.sasl_username,
                "sasl_plain_password": self.sasl_password.get_secret_value(),
            }
        return arguments
