"""Holds the pods of one engine together. vLLM's own executor would hang when one of them goes.

Each worker pod keeps one connection to the leader, and opens it only when its files are verified. The engine
starts once all are there. From then on a pod that loses a connection exits, so the group restarts as one,
whether or not the operator runs.
"""
