"""The router of `routing.affinity: Conversation`: stock HAProxy, with the configuration in `files/`."""
