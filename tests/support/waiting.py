import time


def until(condition, what, seconds=60):
    """Return the condition's first true value. The limit is generous: it only ends a test that has failed."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {what() if callable(what) else what}"
        # Asking costs a sidecar milliseconds, and its verdicts change only every 0.1 s.
        time.sleep(min(0.02 + waited / 10, 0.1))
    return value
