"""The whole runtime against the law: what the user reads equals running the calls in turn on host memory."""
