"""Checkpoints: finding their files, matching their tensors to weights, and reading each device's share.

A weight passes through `finding` (the files), `listing` and `checkpoint` (their tensors), `matching` (which tensor
fills which weight), `shards` (which bytes each device needs) and `loader` (which reads them onto the devices).
"""
