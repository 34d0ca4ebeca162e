import os
from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, DEFAULT_LOGS, KafkaOptions, LogOptions


def run(
    *,
    url: Annotated[str, Parameter(env_var="LENDSTREAM_WEBHOOK_URL")],
    timeout: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=30))] = 10,
    attempts: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    backoff: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=300))] = 1,
    concurrency: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=512))] = 64,
    allow_http: bool = False,
    port: int | None = None,
    host: str = "127.0.0.1",
    kafka: KafkaOptions = DEFAULT_KAFKA,
    logs: LogOptions = DEFAULT_LOGS,
) -> None:
    """Post each intervention to send to your webhook, signed with LENDSTREAM_WEBHOOK_SECRET.

    Nothing replayed or expired is sent. Pause, opt-out, erasure and submission are checked again before each call.
    To change the secret, set both the old and the new one, with a space between, until the webhook has the new one.

    Parameters
    ----------
    url
        The webhook.
    timeout
        Seconds that one call may take.
    attempts
        Calls to make before an intervention becomes a dead letter. Default: as many as fit before it expires.
    backoff
        Seconds before the second call. Each later wait is twice as long, up to five minutes.
    concurrency
        The most calls at once.
    allow_http
        Accept an unencrypted URL that is not on loopback.
    port
        Serve /metrics and /healthz on this port.
    host
        The address for that port. Any but loopback needs a token in LENDSTREAM_TOKEN.
    """
    logs.set_up()
    from lendstream.http_server import Listener
    from lendstream.services.dispatcher.service import dispatch
    from lendstream.services.dispatcher.webhook import SECRET_VARIABLE, Webhook
    from lendstream.services.runtime import run_until_stopped

    webhook = Webhook(
        url=url,
        secret=os.environ.get(SECRET_VARIABLE, ""),
        allow_http=allow_http,
        timeout_s=timeout,
        attempts=attempts,
        backoff_s=backoff,
        concurrency=concurrency,
    )
    listener = None if port is None else Listener(host=host, port=port)
    run_until_stopped(dispatch(kafka.settings(), webhook, listener))
