"""What Apache Kafka runs on: a Java runtime, and its jars."""

import fcntl
import re
import shutil
import subprocess
from pathlib import Path

from lendstream.errors import UserError

# Not 4.3 or 4.4, which can lose a commit when a lone broker restarts (KAFKA-20734).
KAFKA_JARS = "org.apache.kafka:kafka_2.13:4.1.2+org.slf4j:slf4j-simple:1.7.36"
_OLDEST_JAVA = 17


def find_java() -> str:
    remedy = "Install one, for example with `apt install default-jre-headless` or `brew install openjdk`."
    if not (java := shutil.which("java")):
        raise UserError(f"Kafka needs Java {_OLDEST_JAVA} or later, and there is no `java` on the PATH. {remedy}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(?:1\.)?([0-9]+)', banner)
    if not version or int(version[1]) < _OLDEST_JAVA:
        found = version[1] if version else "not working"
        raise UserError(f"Kafka needs Java {_OLDEST_JAVA} or later, and {java} is {found}. {remedy}")
    return java


def kafka_class_path() -> str:
    """Apache's own jars: 45 MB, downloaded once."""
    import jgo

    lock_file = Path.home() / ".cache" / "lendstream-kafka.lock"
    lock_file.parent.mkdir(exist_ok=True)
    with lock_file.open("w") as lock:
        # Two first starts at once would each see the other's half-written jars.
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return ":".join(map(str, jgo.build(KAFKA_JARS).all_jars))
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot download Apache Kafka: {error}. The first start needs the network.") from None
