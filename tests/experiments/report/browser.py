"""A DevTools Protocol client over Chromium's debugging pipe. It needs no socket or dependency."""

import contextlib
import json
import subprocess

_FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--remote-debugging-pipe"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


class Browser:
    def __init__(self, process):
        self._process, self._read_buffer, self._message_id, self._session = process, b"", 0, {}
        self._events = []
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **params):
        self._message_id += 1
        message = {"id": self._message_id, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive_message()).get("id") != self._message_id:
            pass
        return reply["result"]

    def open_page(self, path, width=1060):
        """Loads `path`, and returns the URLs of its subresource requests and its console events."""
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.send_command("Emulation.setDeviceMetricsOverride", **metrics)
        self._events.clear()
        self.send_command("Page.navigate", url=path.as_uri())
        while not self._get_event_params("Page.loadEventFired"):
            self._receive_message()
        self.evaluate_script("0")  # A round trip flushes pending events.
        urls = [
            event["request"]["url"] for event in self._get_event_params("Network.requestWillBeSent")
        ]
        console_methods = ("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")
        requests = [url for url in urls if url != path.as_uri() and not url.startswith("data:")]
        return requests, self._get_event_params(*console_methods)

    def evaluate_script(self, script):
        response = self.send_command("Runtime.evaluate", expression=script, returnByValue=True)
        return response["result"]["value"]

    def _get_event_params(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _receive_message(self):
        while b"\0" not in self._read_buffer:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has exited."
            self._read_buffer += chunk
        message, _, self._read_buffer = self._read_buffer.partition(b"\0")
        self._events.append(json.loads(message))
        return self._events[-1]


@contextlib.contextmanager
def launch_chromium(profile_directory):
    # Chromium reads commands from file descriptor 3, and writes responses to 4.
    redirection_wrapper = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*redirection_wrapper, "chromium", *_FLAGS, f"--user-data-dir={profile_directory}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
