"""`lendstream schema`"""

import json


def run(topic: str | None = None, /) -> None:
    """Print the JSON Schema of a topic's messages, or of every topic by name.

    Parameters
    ----------
    topic
        Such as activity or credit-scores, without the prefix.
    """
    from lendstream.errors import UserError
    from lendstream.events import INPUT_SCHEMAS, OUTPUT_SCHEMAS

    schemas = {
        name: {"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema()}
        for name, model in {**INPUT_SCHEMAS, **OUTPUT_SCHEMAS}.items()
    }
    if topic is not None and topic not in schemas:
        raise UserError(f"There is no topic {topic!r}. Expected one of {', '.join(schemas)}.")
    print(json.dumps(schemas if topic is None else schemas[topic], indent=2))
