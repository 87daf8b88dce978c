"""Both ends of drift under Flower's SecAgg+, which exists only in the fit API."""

QUESTION = "drift-mod"  # in a request for a client's properties, and in the answer
REQUEST = "drift-sums"  # in a client's config
