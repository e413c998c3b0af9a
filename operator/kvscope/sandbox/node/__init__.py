"""A small stand-in for the scheduler, the kubelet and kube-proxy.

It runs each pod's own containers as local processes, on a loopback address that is the pod's IP. It isolates
nothing: it is for trying and testing.
"""
