"""The API server's side of a webhook, for a controller on the fake API."""

import base64

from tests.support.access import Reply

CONFIGURATION = "sharing.cgpulse-controller.cgpulse"


def configuration():
    """As the chart makes it."""
    service = {"namespace": "cgpulse", "name": "cgpulse-controller"}
    webhook = {"name": "sharing.cgpulse.io", "clientConfig": {"service": service}}
    return {"metadata": {"name": CONFIGURATION}, "webhooks": [webhook]}


def registered(api):
    """The authorities and the path that an API server would use now, or None."""
    client = api.find("mutatingwebhookconfigurations", CONFIGURATION)["webhooks"][0]["clientConfig"]
    return (base64.b64decode(client["caBundle"]), client["service"]["path"]) if "caBundle" in client else None


def call(connection, path, body):
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return Reply(response.status, response.read().decode())
