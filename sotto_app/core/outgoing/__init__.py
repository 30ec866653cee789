"""From a plan and an `Ask` to the request that goes upstream."""
